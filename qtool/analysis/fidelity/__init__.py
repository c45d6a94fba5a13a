"""This package compares a model with its float reference, output by output and layer by layer."""
