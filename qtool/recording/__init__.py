"""Running a user's program, and saving what it feeds to onnxruntime."""
