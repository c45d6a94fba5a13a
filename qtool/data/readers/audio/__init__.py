"""Sound files as data, and their preprocessing."""
