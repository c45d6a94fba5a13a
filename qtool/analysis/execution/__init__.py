"""What onnxruntime runs for a model: kernels, fusions, work and speed."""
