"""A model that only extracts patches, as the plan of one strided copy."""

import json
import math
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from npufit.analysis.patches.recognise import followed
from npufit.analysis.patches.strided import Strided
from npufit.backends.host import HostBackend
from npufit.backends.onnx_part import onnx_part
from npufit.backends.protocol import Compilation, Request
from npufit.graph.cut import upstream
from npufit.graph.declined import Declined, need_shape
from npufit.graph.queries import name_of
from npufit.kinds import Engine

# A copy earns a part of its own where it writes this many values, and this many times its input.
_LARGE, _GROWTH = 1 << 20, 4


def copies(graph: ir.Graph) -> list[tuple[Strided, list[ir.Node]]]:
    """Each large extraction of patches, and its nodes."""
    found: dict[ir.Value, Strided] = {}
    for node in graph:
        with suppress(Declined):
            value, view = [*followed(node)][-1]
            if math.prod(view.shape) >= max(_LARGE, _GROWTH * math.prod(need_shape(view.source))):
                found.setdefault(value, view)
    chains = [(view, upstream([value], {view.source})) for value, view in found.items()]
    return [
        chain
        for chain in chains
        if all(sum(n in other for _, other in chains) == 1 for n in chain[1])
    ]


def copied_nodes(graph: ir.Graph) -> list[str]:
    """Of the largest alone, as two in one part would not be one copy."""
    largest = max(copies(graph), key=lambda copy: math.prod(copy[0].shape), default=None)
    return [*map(name_of, largest[1])] if largest else []


class CopyBackend(HostBackend):
    toolchain = distribution = "numpy"
    engine: Engine = "numpy"

    def compile(self, request: Request) -> Compilation:
        ((view, _),) = copies(request.model.graph)
        shape = view.padded_shape
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        plan = {
            "pads": view.pads,
            "offset": sum(
                start * stride for start, stride in zip(view.starts, strides, strict=True)
            ),
            "sizes": [factor.size for factor in view.factors],
            "steps": [factor.step * strides[factor.axis] for factor in view.factors],
        }
        part = replace(onnx_part(request.model), file="model.json", engine="copy")
        (request.folder / part.file).write_text(json.dumps(plan), encoding="utf-8")
        return self.run_samples(part, request)


BACKEND = CopyBackend()
