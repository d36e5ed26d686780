"""The BPU subgraphs of a `.bin` in hbdk-sim, which executes the chip's instructions."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from npufit.backends.worker import WorkerError
from npufit.tensors.spec import Array
from npufit.vendors.horizon.contents import BPU, Contents, Node
from npufit.vendors.horizon.mapper import Mapper

_HBM = "model.hbm"
# hbdk-sim makes the name of a file from that of each tensor.
_MOST_LETTERS = 200
# One sample of a large model takes minutes, and the known aborts come at once.
_TRIAL_SECONDS = 5


def names_fit(node: Node) -> bool:
    return all(len(name) <= _MOST_LETTERS for name in (*node.inputs, *node.outputs))


class Bpu:
    """hbdk-sim adds and removes the padding of aligned shapes itself."""

    def __init__(self, mapper: Mapper, contents: Contents) -> None:
        self._mapper, self._contents = mapper, contents
        # Its report is the one place that tells in which layout a subgraph stores its tensors.
        (reports := mapper.folder / "reports").mkdir()
        mapper.program("hbdk-perf", _HBM, "--output-dir", reports.name)
        self._options = {
            file.stem: json.loads(file.read_bytes())["summary"]["compiling options"]
            for file in reports.glob("*.json")
        }

    def try_subgraphs(self, inputs: Sequence[Array]) -> None:
        """Raises for code that hbdk-sim aborts on, though the quantized model runs.

        `inputs` are those of the file. An NV12 frame is taken from them, and the rest is zeros.
        """
        contents = self._contents
        given = zip(contents.inputs, inputs, strict=True)
        frames = {name: array for name, array in given if contents.formats[name] == "nv12"}
        for node in (node for node in contents.nodes if node.operator == BPU and names_fit(node)):
            tensors = {name: contents.tensors[name] for name in node.inputs}
            zeros = {name: np.zeros(own.shape, own.dtype) for name, own in tensors.items()}
            self._simulate(node, [(zeros | frames)[name] for name in node.inputs], _TRIAL_SECONDS)

    def run(self, node: Node, inputs: Sequence[Array]) -> list[Array]:
        folder = self._simulate(node, inputs, None)
        outputs = [_read(folder, place) for place in range(len(node.outputs))]
        planar = "--output-layout NCHW" in self._options[node.name]
        return [array.transpose(0, 3, 1, 2) if planar else array for array in outputs]

    def _simulate(self, node: Node, inputs: Sequence[Array], seconds: int | None) -> Path:
        """Returns the folder of its outputs."""
        if node.name not in self._options:
            raise WorkerError("the file has no BPU code of that name", LookupError.__name__)
        folder = self._mapper.folder / "bpu"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        files, sizes = [], []
        for place, (name, array) in enumerate(zip(node.inputs, inputs, strict=True)):
            nv12, shape = self._contents.formats.get(name) == "nv12", array.shape
            # It tells a frame from a tensor by the file's ending.
            files.append(f"{folder.name}/{place}.{'yuv' if nv12 else 'bin'}")
            sizes.append(f"{shape[1] * 2 // 3}x{shape[2]}" if nv12 else "")
            array.tofile(self._mapper.folder / files[-1])
        words = ["--hbm", _HBM, "--model-name", node.name, "--input-binary", ",".join(files)]
        if any(sizes):
            words += ["--yuv-size", ",".join(sizes)]
        self._mapper.program("hbdk-sim", *words, "--output", folder.name, seconds=seconds)
        return folder


def _read(folder: Path, place: int) -> Array:
    """As NHWC, whatever the layout in memory.

    By number, as hb_model_modifier renames an output in the graph and not in the subgraph.
    """
    for file in folder.glob(f"hbdk_output{place}_*_elem_int.txt"):
        lines = file.read_text(encoding="utf-8").splitlines()
        sizes = next(line for line in lines if line.startswith("#valid_dim=")).partition("=")[2]
        values = " ".join(line for line in lines if not line.startswith("#"))
        return np.fromstring(values, np.int64, sep=" ").reshape([*map(int, sizes.split("x"))])
    raise WorkerError(f"hbdk-sim wrote no output {place}", FileNotFoundError.__name__)
