"""This package rewrites a model into an equal one, before and after quantization. `pipeline.py` gives the order."""
