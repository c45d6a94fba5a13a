"""From a float model, a plan and its parameters to the quantized model, fenced against the runtime's optimizer."""
