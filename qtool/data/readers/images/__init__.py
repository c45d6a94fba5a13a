"""Image files as data, and their preprocessing."""
