"""This package fuses functions that are written as several nodes, and folds constants into layers."""
