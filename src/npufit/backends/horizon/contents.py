"""What a `.bin` holds: a graph of BPU subgraphs and CPU nodes, read by the vendor's own module."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npufit.tensors.archive import read_npz
from npufit.tensors.spec import Array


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
    outputs: list[str]
    nodes: list[Node]
    tensors: Mapping[str, Tensor]
    constants: Mapping[str, Array]
    # The constants that hold the scales of integer outputs.
    raw_scales: list[str]


def read_contents(folder: Path) -> Contents:
    """From the files that the job's `unpack` wrote."""
    graph = json.loads((folder / "graph.json").read_bytes())
    notes: dict[str, str] = graph["notes"]
    arrays = read_npz(folder / "constants.npz").values()
    return Contents(
        chip=notes["MARCH"],
        inputs=graph["inputs"],
        formats=dict(
            zip(*(notes[key].split(";") for key in ("INPUT_NAMES", "INPUT_TYPE_RT")), strict=True)
        ),
        outputs=graph["outputs"],
        nodes=[Node(**each) for each in graph["nodes"]],
        tensors={name: Tensor(dtype, tuple(shape)) for name, dtype, shape in graph["tensors"]},
        constants=dict(zip(graph["constants"], arrays, strict=True)),
        raw_scales=[
            name
            for key, name in notes.items()
            if key.startswith("DN_D_") and key.endswith("_scale")
        ],
    )
