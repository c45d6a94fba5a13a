"""This package checks that the rewrites left a model's outputs as they were."""
