"""Feeds in, statistics out: streaming reducers that merge, and the file that keeps them."""
