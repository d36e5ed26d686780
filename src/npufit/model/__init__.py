"""Loading, normalising, editing and running ONNX graphs."""
