"""The calls to hb_mapper. This runs in its environment, and imports nothing of npufit.

The RDK X3's own toolchain has Python 3.8 (D-Robotics/rdk_doc, environment_config.md).
"""

from __future__ import annotations

import json
import os
import resource
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

# It starts its own programs by name.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"

import hbdk.config  # noqa: F401  # each build would import it again
import numpy as np
from horizon_tc_ui import HB_ONNXRuntime
from horizon_tc_ui.hb_mapper import main as hb_mapper
from horizon_tc_ui.hb_model_modifier import cmd_main as hb_model_modifier
from horizon_tc_ui.hbdtort.runtime_pb2 import AttributeProto, ModelProto, TensorTypeProto

_COMMANDS = {"hb_mapper": hb_mapper, "hb_model_modifier": hb_model_modifier}
_BPU_CODE = "PACKED_HBM_MODEL"
_ATTRIBUTE_FIELDS = {
    "FLOAT": "f",
    "INT": "i",
    "STRING": "s",
    **{kind: kind.lower() for kind in ("FLOATS", "INTS", "STRINGS")},
}


class HorizonJob:
    def __init__(self) -> None:
        self._sessions: dict[int, Any] = {}

    def command(self, words: list[str]) -> None:
        # At O3 it puts its configuration's folder into a command line, where a space splits it.
        folder, alias = Path.cwd(), f"/proc/{os.getpid()}/fd/{os.open('.', os.O_RDONLY)}"
        sys.argv = [f"{alias}/{word}" if word.endswith(".yaml") else word for word in words]
        try:
            _COMMANDS[words[0]]()
        except SystemExit as end:
            if end.code:
                raise
        finally:
            os.chdir(folder)

    def program(self, words: list[str], seconds: int | None) -> None:
        limit = partial(resource.setrlimit, resource.RLIMIT_CPU, (seconds or 0, seconds or 0))
        done = subprocess.run(
            words,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            preexec_fn=limit if seconds else None,
        )
        if done.returncode and not (seconds and done.returncode == -signal.SIGKILL):
            lines = done.stdout.decode(errors="replace").splitlines()
            said = [line for line in lines if "set log level" not in line][:3]
            raise RuntimeError(f"{words[0]} ends with status {done.returncode} ({' '.join(said)})")

    def open(self, model: str, slot: int) -> None:
        # By default it frees the first axis of each input, and loads the model again for each.
        self._sessions[slot] = HB_ONNXRuntime(model_file=model, input_batch=1)

    def simulate(self, inputs: str, outputs: str, frames: list[int], slot: int) -> None:
        """Frames come as NHWC, and the model takes some as NCHW."""
        session, feeds = self._sessions[slot], {}
        with np.load(inputs) as archive:
            for place, wanted in enumerate(session.get_inputs()):
                array = archive[f"in{place}"]
                planar = place in frames and list(array.shape[1:]) != list(wanted.shape[1:])
                feeds[wanted.name] = array.transpose(0, 3, 1, 2) if planar else array
        np.savez(outputs, *session.run_direct(None, feeds))

    def unpack(self, binary: str) -> None:
        """Writes the `.bin`'s BPU code, its constants and its graph, each to a file."""
        model = ModelProto.FromString(Path(binary).read_bytes())
        if len(model.graphs) != 1 or not model.metadata_props_info:
            raise ValueError("it does not hold one whole model")
        graph = model.graphs[0]
        constants = {tensor.name: tensor for tensor in graph.initializer}
        Path("model.hbm").write_bytes(constants.pop(_BPU_CODE).string_data[0])
        np.savez("constants.npz", *map(_array, constants.values()))
        tensors = (*graph.value_info, *graph.input, *graph.output)
        content = {
            "notes": dict(model.metadata_props_info[0].model_info),
            "inputs": [tensor.name for tensor in graph.input],
            "outputs": [tensor.name for tensor in graph.output],
            "nodes": [_node(node) for node in graph.node],
            "tensors": [
                (tensor.name, _dtype(tensor.type), list(tensor.type.dim)) for tensor in tensors
            ],
            "constants": list(constants),
        }
        Path("graph.json").write_text(json.dumps(content, default=_plain))


def _dtype(kind: Any) -> str:
    name: str = TensorTypeProto.DataType.Name(kind.elem_type).lower()
    return {"float": "float32", "double": "float64"}.get(name, name)


def _array(tensor: Any) -> Any:
    """One field holds its values."""
    fields = (value for field, value in tensor.ListFields() if field.name.endswith("_data"))
    values = np.array(next(fields, ()), _dtype(tensor.shape_type))
    return values.reshape(tuple(tensor.shape_type.dim))


def _node(node: Any) -> dict[str, Any]:
    """An attribute of a kind that JSON cannot hold is None."""
    attributes = {}
    for attribute in node.attribute:
        field = _ATTRIBUTE_FIELDS.get(AttributeProto.AttributeType.Name(attribute.type))
        attributes[attribute.name] = field and getattr(attribute, field)
    return {
        "name": node.name,
        "operator": node.op_type,
        "inputs": node.input,
        "outputs": node.output,
        "attributes": attributes,
    }


def _plain(value: Any) -> object:
    return value.decode() if isinstance(value, bytes) else list(value)


JOB = HorizonJob
