"""Comparing a model with its float reference, by outputs and by layers."""
