"""Arrays as data: from numpy's files, from ONNX test data, or from Python."""
