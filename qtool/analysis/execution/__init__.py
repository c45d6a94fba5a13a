"""This package finds out what onnxruntime runs for a model: kernels, fusions, multiply-adds and speed."""
