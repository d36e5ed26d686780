"""The few neurons of a feed-forward block that are huge at a few tokens get a branch of their own.

They set the range of the block's tensors, and leave the other tokens few steps (Sun et al., 2024:
massive activations). Apart, they can have the higher precision at little cost.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import Declined
from npufit.graph.edit import Editor
from npufit.graph.queries import constant, name_of, read_by
from npufit.graph.section import live_nodes
from npufit.graph.simplifying.simplify import drop_unused
from npufit.tensors.spec import Array, Sample
from npufit.transforms.quantization.calibration import tensor_values
from npufit.transforms.quantization.channel_groups import closed_groups
from npufit.transforms.quantization.layers import set_constant
from npufit.transforms.rewrites.fast_forms.columns import Columns

# A chip computes this many channels at once.
_APART, _NARROWEST = 16, 256
# Without them, the range of the neurons or of the block's result must shrink to this share.
_WORTH_A_BRANCH = 0.5


@dataclass(frozen=True)
class _Block:
    hidden: Columns
    last: ir.Node

    @property
    def rows(self) -> Array:
        return np.asarray(constant(self.last.inputs[1]))


def split_loud_neurons(model: ir.Model, samples: Sequence[Sample]) -> bool:
    """Whether it has split any."""
    blocks = _blocks(model.graph)
    names = [name_of(block.hidden.result) for block in blocks]
    runs = [*tensor_values(model, names, samples)] if blocks else []
    editor, split = Editor(model), False
    for block, name in zip(blocks, names, strict=True):
        values = np.concatenate([run[name].reshape(-1, len(block.rows)) for run in runs])
        sizes = np.abs(values).max(0) * np.abs(block.rows).max(1)
        loud = np.sort(np.argsort(sizes)[-_APART:])
        whole = values @ block.rows
        pairs = (
            (whole - values[:, loud] @ block.rows[loud], whole),
            (np.delete(values, loud, 1), values),
        )
        if any(np.ptp(rest) < _WORTH_A_BRANCH * np.ptp(own) for rest, own in pairs):
            _branch(editor, block, loud)
            split = True
    drop_unused(model)
    return split


def _blocks(graph: ir.Graph) -> list[_Block]:
    blocks = []
    for group in closed_groups(live_nodes(graph)):
        products = [[node.op_type for node in own] for own in (group.makers, group.takers)]
        if products != [["MatMul"], ["MatMul"]]:
            continue
        (first,), (last,) = group.makers, group.takers
        with suppress(Declined):
            block = _Block(Columns.of(first), last)
            if block.hidden.result is last.inputs[0] and len(block.rows) >= _NARROWEST:
                blocks.append(block)
    return blocks


def _branch(editor: Editor, block: _Block, loud: Array) -> None:
    """It joins after the residual sum, so that no loud value comes before that."""
    end, shape = block.last, block.last.outputs[0].shape
    while (after := read_by(end.outputs[0], "Add")) and after.outputs[0].shape == shape:
        end = after
    draft, rows, uses = editor.draft(end), block.rows, [*end.outputs[0].uses()]
    quiet = np.ones(len(rows), np.float32)
    quiet[loud] = 0
    neurons, first = block.hidden.only(draft, loud), block.hidden.nodes[0]
    set_constant(editor, first, 1, np.asarray(constant(first.inputs[1])) * quiet)
    set_constant(editor, block.last, 1, rows * quiet[:, None])
    product = draft.op("MatMul", neurons, rows[loud])
    draft.pass_through(end.outputs[0], draft.op("Add", end.outputs[0], product), uses)
