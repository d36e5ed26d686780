"""Patch extraction, whichever way it is spelt, in the form that the target has."""

from contextlib import suppress

import onnx_ir as ir

from npufit.analysis.patches.forms import as_convolutions, as_gathers
from npufit.analysis.patches.recognise import followed
from npufit.analysis.patches.strided import Strided
from npufit.graph.declined import Declined, need
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.rule import rule

_STEPS_BACK = 4


@rule("NF552", "Conv Gather Transpose", "takes the patches with small identity Convs")
def patches_as_convolutions(new: Attempt) -> dict[ir.Value, ir.Value]:
    """PyTorch's unfold and TensorFlow's extract_patches become a Conv whose filters each hold a
    single one. A window of over 7 is taken by rows and then by columns, in tiles of 7."""
    value, view = _patches(new.node)
    return {value: as_convolutions(new, view)}


@rule("NF553", "Conv", "takes the patches with two Gathers")
def patches_as_gathers(new: Attempt) -> dict[ir.Value, ir.Value]:
    """A Conv whose filters each hold a single one only copies values, so the columns and then the
    rows of its windows are gathered."""
    value, view = _patches(new.node)
    return {value: as_gathers(new, view)}


def _patches(node: ir.Node) -> tuple[ir.Value, Strided]:
    """The last tensor that only moves the patches of which `node` is a step."""
    start: ir.Node | None = node
    for _ in range(_STEPS_BACK):
        with suppress(Declined):
            if start and node.outputs[0] in (views := dict(followed(start))):
                value, view = [*views.items()][-1]
                windows = len({factor.axis for factor in view.factors}) < len(view.factors)
                # Windows that tile the image count where PyTorch's Gathers take them.
                skips = view.has_windows or start.op_type == "Gather"
                need(windows and skips, "it takes no windows")
                return value, view
        before = start.inputs[0] if start and start.inputs else None
        start = before.producer() if before else None
    raise Declined("it extracts no patches")
