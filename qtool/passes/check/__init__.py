"""Checking that the rewrites left a model's outputs as they were."""
