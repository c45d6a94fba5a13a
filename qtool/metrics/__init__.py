"""Comparing two models' outputs, each in the terms in which its user reads it."""
