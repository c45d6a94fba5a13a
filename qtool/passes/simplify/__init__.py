"""Removing work: constants, no-ops, repeated nodes and shape arithmetic."""
