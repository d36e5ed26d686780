"""An ONNX part on an NVIDIA GPU. onnxruntime's executor picks the provider by the part's engine."""

from npufit.runtime.onnxruntime_executor import OnnxruntimeExecutor

CudaExecutor = OnnxruntimeExecutor
