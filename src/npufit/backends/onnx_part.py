"""A model as a part that onnxruntime runs, in a bundle for any target."""

from pathlib import Path

import onnx_ir as ir

from npufit.model.graph import specs_of
from npufit.model.io import save_model
from npufit.runtime.manifest import Part

_FILE = "model.onnx"


def write_onnx_part(model: ir.Model, folder: Path) -> Part:
    save_model(model, folder / _FILE)
    return Part(_FILE, "onnxruntime", specs_of(model.graph.inputs), specs_of(model.graph.outputs))
