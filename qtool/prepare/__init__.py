"""A model in, an equal float model out: tidy, and in the form that onnxruntime runs fastest."""
