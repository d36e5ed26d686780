"""Models from other frameworks, and operators outside ONNX, as standard ONNX."""
