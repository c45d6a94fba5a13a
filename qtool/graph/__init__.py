"""Loading, saving, editing and running models: all that touches model files and onnxruntime."""
