"""This package explains a model, as plain data: its kernels, its faults and its distance from a reference."""
