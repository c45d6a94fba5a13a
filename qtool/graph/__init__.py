"""Loading, saving, querying and editing models."""
