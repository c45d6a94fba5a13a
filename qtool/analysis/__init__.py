"""Explaining a model: which kernels run, what is wrong, and how it compares. Reports are plain data."""
