"""Exact float rewrites, one per file, for before and after quantization."""
