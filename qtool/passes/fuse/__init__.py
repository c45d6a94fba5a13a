"""Turning spelled-out functions into single nodes, and folding constants into layers."""
