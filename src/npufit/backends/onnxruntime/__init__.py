"""onnxruntime on the host's CPU."""
