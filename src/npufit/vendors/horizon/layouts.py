"""The inputs and outputs of a `.bin` as a board's memory holds them."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from npufit.runtime.manifest import Part
from npufit.runtime.program import Layout, row_strides
from npufit.vendors.horizon.contents import BPU, Contents
from npufit.vendors.horizon.mapper import Mapper
from npufit.vendors.horizon.match import in_part_order

Layouts = dict[str, Layout | None]
_LISTING = "features.json"


def read_layouts(mapper: Mapper, contents: Contents, part: Part) -> tuple[Layouts, Layouts]:
    """Without scales. `contents` is unpacked in the mapper's folder, and in the file's order."""
    mapper.program("hbdk-disas", "--json", "--output", _LISTING, "model.hbm")
    listed = json.loads((mapper.folder / _LISTING).read_bytes())
    subgraphs = {subgraph["model name"]: subgraph for subgraph in listed}
    ordered = in_part_order(contents, part)
    inputs, outputs = (
        {
            spec.name: _layout(contents, subgraphs, name, own.index(name), side)
            for spec, name in zip(specs, names, strict=False)
        }
        for side, specs, names, own in (
            ("input", part.inputs, ordered.inputs, contents.inputs),
            ("output", part.outputs, ordered.outputs, contents.outputs),
        )
    )
    return inputs, outputs


def _layout(
    contents: Contents, subgraphs: Mapping[str, Any], name: str, index: int, side: str
) -> Layout | None:
    """A tensor of the CPU's is dense. One of the BPU's has the padding that its subgraph lists."""
    tensor, padded = contents.tensors[name], contents.tensors[name].shape
    if contents.formats.get(name) == "nv12":  # the board's camera path decides its rows
        return None
    for node in (node for node in contents.nodes if node.operator == BPU):
        names = node.inputs if side == "input" else node.outputs
        if name in names:
            feature = subgraphs[node.name][f"{side} features"][names.index(name)]
            planar = feature["layout type name"].startswith("NCHW")
            axes = (0, 3, 1, 2) if planar else (0, 1, 2, 3)
            valid, padded = (
                tuple(feature[f"{kind} dim"][a] for a in axes) for kind in ("valid", "aligned")
            )
            if valid != tensor.shape or not feature["layout type name"].endswith("_NATIVE"):
                return None
    size = int(np.prod(padded)) * np.dtype(tensor.dtype).itemsize
    made = Layout(name, index, tensor.dtype, tensor.shape, row_strides(padded), size)
    is_frame = contents.formats.get(name, "featuremap") != "featuremap"
    turned = name in contents.transposed or (is_frame and tensor.shape[-1] != 3)
    return replace(made, order="NCHW") if turned else made
