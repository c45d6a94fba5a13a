"""Turn a float ONNX model into an int8 one that is faster on onnxruntime and still right."""
