"""The toolchain: a compiler that only copies the ONNX model, and onnxruntime as its simulator.

A real one runs in the vendor's own environment, so this imports nothing of npufit.
"""

import shutil

import numpy as np
import onnx
import onnxruntime


class ToyJob:
    def build(self, model: str, file: str) -> None:
        for node in onnx.load(model).graph.node:
            if node.op_type == "Atan":
                raise ValueError(f"toycc has no kernel for the Atan {node.name!r}")
        shutil.copyfile(model, file)

    def open(self, file: str) -> None:
        self._session = onnxruntime.InferenceSession(file)

    def simulate(self, inputs: str, outputs: str) -> None:
        names = [tensor.name for tensor in self._session.get_inputs()]
        feeds = dict(zip(names, np.load(inputs).values(), strict=True))
        np.savez(outputs, *self._session.run(None, feeds))


JOB = ToyJob
