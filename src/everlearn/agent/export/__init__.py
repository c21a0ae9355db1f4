"""Export of a task's policy as an ONNX file. See docs/shipping.md."""
