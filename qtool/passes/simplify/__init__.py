"""This package removes needless work: constant expressions, no-ops, duplicates and shape arithmetic."""
