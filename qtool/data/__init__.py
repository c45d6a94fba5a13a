"""Data as people have it, turned into feeds in one pass: find, decode, batch, conform. See `source.open_data`."""
