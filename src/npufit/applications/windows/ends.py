"""Making a window's nodes see the true end of their input, wherever in the window it lies."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from npufit.applications.windows.reach import Fill
from npufit.applications.windows.regions import Region
from npufit.applications.windows.tracks import Tracks, then
from npufit.graph.declined import need, need_shape
from npufit.graph.edit import Draft, Editor
from npufit.graph.queries import given, name_of, opset_of
from npufit.runtime.windows import Scaling, Strip

_LEAST_SHARE = 1e-3


def mask_ends(window: ir.Model, region: Region, tracks: Tracks) -> tuple[Strip, ...]:
    """`window` is a static copy of `region`. Returns the masks that it now takes as inputs."""
    editor, copies = Editor(window), {name_of(node): node for node in window.graph}
    masks: dict[tuple[Strip, ir.DataType], ir.Value] = {}
    filled: dict[tuple[ir.Value, Fill], ir.Value] = {}

    def mask_for(strip: Strip, dtype: ir.DataType | None) -> ir.Value:
        need(dtype and dtype.is_floating_point(), "it pads a tensor of integers")
        shape = tuple(size if axis == strip.axis else 1 for axis, size in enumerate(strip.shape))
        key = replace(strip, name="", shape=shape, skip=0), dtype or ir.DataType.FLOAT
        if key not in masks:
            masks[key] = ir.val(editor.names.fresh("within_length"), key[1], shape)
            window.graph.inputs.append(masks[key])
        return masks[key]

    for original, local in region.items():
        if (fill := local.reach.fill) is None or name_of(original) not in copies:
            continue
        node, strip = copies[name_of(original)], tracks.strip(local.cut[0])
        draft, x = editor.draft(node), given(node.inputs)[0]
        settings = {name: attr.value for name, attr in node.attributes.items()}
        ends = _Ends(draft, strip.axis, opset_of(window))
        if node.op_type == "Pad":  # its result has room for the fill, even at the window's end
            length = then(strip.length, Scaling(plus=local.reach.end))
            mask = mask_for(replace(tracks.strip(original.outputs[0]), length=length), x.dtype)
            draft.commit([ends.fill(draft.op("Pad", *node.inputs, **settings), mask, fill)])
        elif fill.mode == "average":
            mask, wide = mask_for(strip, x.dtype), list(need_shape(x))
            wide[:2] = 1, 1
            shares = draft.op("AveragePool", draft.op("Expand", mask, wide), **settings)
            total = draft.op("AveragePool", draft.op("Mul", x, mask), **settings)
            draft.commit([draft.op("Div", total, draft.op("Max", shares, _LEAST_SHARE))])
        else:
            if (x, fill) not in filled:
                filled[x, fill] = ends.fill(x, mask_for(strip, x.dtype), fill)
            node.replace_input_with(0, filled[x, fill])
            draft.keep_node()
    return tuple(replace(strip, name=name_of(mask)) for (strip, _), mask in masks.items())


class _Ends:
    def __init__(self, draft: Draft, axis: int, opset: int) -> None:
        self._op, self._axis, self._opset = draft.op, axis, opset

    def fill(self, x: ir.Value, mask: ir.Value, fill: Fill) -> ir.Value:
        op = self._op
        if fill.mode == "constant":
            x = op("Mul", x, mask)
            return op("Add", x, op("Mul", self._past(mask), fill.value)) if fill.value else x
        for index in range(fill.count):  # each turn makes one more position right
            mirrors = fill.mode == "reflect"
            mask = self._shifted(mask, 1) if mirrors and index else mask
            earlier = self._shifted(x, 2 * index + 2 if mirrors else 1)
            x = op("Add", op("Mul", x, mask), op("Mul", earlier, self._past(mask)))
        return x

    def _past(self, mask: ir.Value) -> ir.Value:
        return self._op("Add", self._op("Mul", mask, -1.0), 1.0)

    def _shifted(self, x: ir.Value, count: int) -> ir.Value:
        """Each value moves on by `count` positions, and the first ones also stay."""
        pieces = [self._start(x, end) for end in (count, need_shape(x)[self._axis] - count)]
        return self._op("Concat", *pieces, axis=self._axis)

    def _start(self, x: ir.Value, end: int) -> ir.Value:
        if self._opset < 10:
            return self._op("Slice", x, starts=[0], ends=[end], axes=[self._axis])
        return self._op("Slice", x, *(np.array([n], np.int64) for n in (0, end, self._axis)))
