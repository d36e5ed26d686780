"""What a `.bin` holds: a graph of BPU subgraphs and CPU nodes, read by the vendor's own module."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npufit.tensors.archive import read_npz
from npufit.tensors.spec import Array

BPU = "BPU"
_INPUT_NOTES = ("INPUT_NAMES", "INPUT_TYPE_RT", "INPUT_SHAPE")

_VIDEO = "yuv420sp_bt601_video"


@dataclass(frozen=True)
class Node:
    name: str
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Tensor:
    """Its shape is without the padding that a board adds."""

    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Contents:
    chip: str
    inputs: list[str]
    # By input: "featuremap", "nv12", "rgb" or "bgr".
    formats: Mapping[str, str]
    # The inputs in "nv12" that have video's range.
    in_video_range: Collection[str]
    outputs: list[str]
    nodes: list[Node]
    tensors: Mapping[str, Tensor]
    constants: Mapping[str, Array]
    # The constants that hold the scales of integer outputs.
    raw_scales: list[str]
    # Inputs that the model has as NHWC and the `.bin` takes as NCHW, as older x3 bundles do.
    transposed: list[str]


def read_contents(folder: Path) -> Contents:
    """From the files that the job's `unpack` wrote."""
    graph = json.loads((folder / "graph.json").read_bytes())
    notes: dict[str, str] = graph["notes"]
    arrays = read_npz(folder / "constants.npz").values()
    tensors = {name: Tensor(dtype, tuple(shape)) for name, dtype, shape in graph["tensors"]}
    names, kinds = (notes[key].split(";") for key in ("INPUT_NAMES", "INPUT_TYPE_RT"))
    formats = dict(zip(names, kinds, strict=True))
    contents = Contents(
        chip=notes["MARCH"],
        inputs=graph["inputs"],
        formats={name: "nv12" if own == _VIDEO else own for name, own in formats.items()},
        in_video_range=[name for name, own in formats.items() if own == _VIDEO],
        outputs=graph["outputs"],
        nodes=[Node(**node) for node in graph["nodes"]],
        tensors=tensors,
        constants=dict(zip(graph["constants"], arrays, strict=True)),
        raw_scales=[
            name
            for key, name in notes.items()
            if key.startswith("DN_D_") and key.endswith("_scale")
        ],
        transposed=_transposed(notes, tensors),
    )
    _require_links(contents)
    return contents


def _transposed(notes: Mapping[str, str], tensors: Mapping[str, Tensor]) -> list[str]:
    """The compiler adds a Transpose named after the input, or removes one of the model's."""
    added, removed = notes.get("ADD_NODES_IN_BUILD", ""), notes.get("DELETED_NODES_IN_BUILD")
    rows = zip(*(notes[key].split(";") for key in _INPUT_NOTES), strict=True)
    shapes = {
        name: shape for name, form, shape in rows if form == "featuremap" and shape.count("x") == 3
    }
    return [
        name
        for name, shape in shapes.items()
        if f"transpose_node_{name}2nhwc" in added.split()
        or (removed and (len(shapes) == 1 or shape != "x".join(map(str, tensors[name].shape))))
    ]


def _require_links(contents: Contents) -> None:
    known = {"", *contents.inputs, *contents.constants}
    for node in contents.nodes:
        if not known.issuperset(node.inputs) or set(node.outputs) - {"", *contents.tensors}:
            raise ValueError(f"its node {node.name!r} has a tensor that it does not define")
        known.update(node.outputs)
    if not known.issuperset(contents.outputs):
        raise ValueError("no node makes one of its outputs")
