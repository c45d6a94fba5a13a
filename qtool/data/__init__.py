"""Data as people have it, turned into feeds: one reader per format. `source.open_data` is the way in."""
