"""Sessions, tracing, timing and optimized graphs: all that touches onnxruntime."""
