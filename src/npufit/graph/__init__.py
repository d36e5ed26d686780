"""Small helpers over onnx_ir: reading, editing, cutting, converting and running a graph."""
