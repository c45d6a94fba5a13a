"""Rewrites for products whose weights are stacked in one tensor."""
