"""Weights that make up for the rounding before them, and are themselves rounded by their effect.

Layer by layer, a least-squares fit brings the rounded model back to the original's results. GPTQ
(Frantar et al., 2022) then puts the weights on the chip's grid, and the bias takes what is left.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from npufit import progress
from npufit.graph.edit import Editor
from npufit.graph.queries import attribute, constant, given, name_of, reads
from npufit.graph.section import live_nodes
from npufit.graph.simplifying.simplify import drop_unused
from npufit.graph.sliding_window import geometry_at
from npufit.graph.stepwise import Stepper, Tensors, evaluate, feed, last_reads
from npufit.profiles.schema import Arithmetic
from npufit.tensors.spec import Array, Sample
from npufit.transforms.quantization.channel_groups import by_groups, data_axis, set_weights
from npufit.transforms.quantization.imitation import grid_of
from npufit.transforms.quantization.layers import add_to_bias, bias_of

# Of all samples together: the places that a layer is fitted on, and their values.
_MOST_ROWS, _MOST_VALUES = 12_000, 1 << 23
# Of a place, over the mean.
_LEAST_IMPORTANCE, _MOST_IMPORTANCE, _FAR_OFF = 0.2, 20.0, 2.0
_WIDEST, _BLOCK = 5000, 128
_DAMPING, _FEWEST_FOR_A_GAIN = 0.01, 8


class _Run:
    """A model on all samples, one node at a time."""

    def __init__(self, model: ir.Model, samples: Sequence[Sample]) -> None:
        self.nodes, self._model = live_nodes(model.graph), model
        self._ahead = iter(self.nodes)
        self._spent = last_reads(self.nodes)
        self.tensors = [feed(model.graph, sample) for sample in samples]
        self._fixed: Tensors = {}
        live = {*self.nodes}
        for node in (node for node in model.graph if node not in live):
            self._fixed |= evaluate(model, node, self._fixed)

    def up_to(self, name: str) -> ir.Node:
        """Runs the nodes before this one, which the caller has to `step` through."""
        while (node := next(self._ahead)).name != name:
            self.step(node)
        return node

    def step(self, node: ir.Node) -> list[Array]:
        stepper = Stepper(self._model)  # one session for each node would keep its memory
        fixed, results = {v: self._fixed[v] for v in reads(node) if v in self._fixed}, []
        for tensors in self.tensors:
            tensors |= stepper.evaluate(node, tensors | fixed)
            results.append(tensors[given(node.outputs)[0]])
            for value in self._spent.get(node, ()):
                tensors.pop(value, None)
        return results


def refit(
    original: ir.Model,
    model: ir.Model,
    imitation: ir.Model,
    chip: Arithmetic,
    names: Collection[str],
    samples: Sequence[Sample],
    importance: Mapping[str, Sequence[Array]],
) -> None:
    """Changes these layers in `model` and its `imitation`.

    `importance` is of each sample's places, by layer.
    """
    exact, rounded, random = (
        _Run(original, samples),
        _Run(imitation, samples),
        np.random.default_rng(0),
    )
    editors = Editor(imitation), Editor(model)
    layers = [node for node in model.graph if node.name in names and not attribute(node, "transA")]
    for number, own in enumerate(layers, 1):
        progress.step(f"rounding weights by their effect (layer {number} of {len(layers)})")
        twin, node = exact.up_to(name_of(own)), rounded.up_to(name_of(own))
        inputs = [tensors[given(node.inputs)[0]] for tensors in rounded.tensors]
        rows = _rows(twin, inputs, exact.step(twin), importance.get(name_of(own)), random)
        # Where no bias can take the mean of the errors, the weights must.
        centres = node.op_type != "MatMul" or bool(bias_of(node))
        if rows and (made := _fit(twin, *rows, chip, centres)):
            for editor, changed in zip(editors, (node, own), strict=True):
                set_weights(editor, changed, made[0])
                if centres:
                    add_to_bias(editor, changed, made[1])
        rounded.step(node)
    drop_unused(model)
    drop_unused(imitation)


def _rows(
    node: ir.Node,
    inputs: Sequence[Array],
    results: Sequence[Array],
    importance: Sequence[Array] | None,
    random: np.random.Generator,
) -> tuple[Array, Array, Array] | None:
    """At some places: what the layer reads and should give, by group, and how much that counts."""
    groups, _, width, window = by_groups(node).shape
    scaled = any(attribute(node, name, 1) != 1 for name in ("alpha", "beta"))
    if width * window > _WIDEST or scaled:
        return None
    most = max(min(_MOST_ROWS, _MOST_VALUES // (groups * width * window)) // len(inputs), 1)
    read, given_back, weights = [], [], []
    for number, (data, result) in enumerate(zip(inputs, results, strict=True)):
        result = np.moveaxis(result, data_axis(node), -1)
        count = result.size // result.shape[-1]
        chosen = random.choice(count, most, replace=False) if count > most else np.arange(count)
        at = np.unravel_index(chosen, result.shape[:-1] or (1,))
        windows = _windows(node, data) if node.op_type == "Conv" else np.atleast_2d(data)
        read.append(windows[at].reshape(len(chosen), groups, -1))
        given_back.append(np.atleast_2d(result)[at].reshape(len(chosen), groups, -1))
        weights.append(importance[number][chosen] if importance else np.ones(len(chosen)))
    first, second = (np.concatenate(own).swapaxes(0, 1) for own in (read, given_back))
    shares = np.concatenate(weights)
    usable = shares.any() and np.isfinite(first.sum() + second.sum())
    return (first, second, shares / shares.mean()) if usable else None


def _shares(importance: Array, residual: Array) -> Array:
    """A few places must not decide alone. The others count a little, unless they are far off.

    Those were clipped because they do not matter, and no weights could bring them back.
    """
    own, misses = np.minimum(importance, _MOST_IMPORTANCE), np.square(residual).sum((0, 2)) + 1e-30
    usual = _FAR_OFF * np.average(misses, weights=own)
    shares = own + _LEAST_IMPORTANCE * np.minimum(usual / misses, 1)
    return np.asarray(shares / shares.sum(), np.float32)


def _windows(conv: ir.Node, data: Array) -> Array:
    """By batch, place of the result, channel and place in the window."""
    kernel = np.shape(np.asarray(constant(conv.inputs[1])))[2:]
    strides, dilations, pads = geometry_at(conv, kernel, data.shape[2:])
    rank = len(kernel)
    if any(pads):
        data = np.pad(data, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    reach = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
    windows = sliding_window_view(data, reach, tuple(range(2, 2 + rank)))
    stepped = windows[tuple(slice(None, None, step) for step in (1, 1, *strides, *dilations))]
    return np.moveaxis(stepped, 1, 1 + rank)


def _fit(
    node: ir.Node, read: Array, wanted: Array, importance: Array, chip: Arithmetic, centres: bool
) -> tuple[Array, Array] | None:
    """Its weights on the grid, and what to add to its bias."""
    grouped = by_groups(node)
    weights = grouped.reshape(*grouped.shape[:2], -1)
    own_bias = constant(node.inputs[2]) if len(given(node.inputs)) > 2 else None
    if own_bias is not None:
        if own_bias.size != weights.shape[0] * weights.shape[1]:
            return None
        wanted = wanted - own_bias.reshape(len(weights), 1, -1)
    shares = _shares(importance, wanted - read @ weights.swapaxes(1, 2))
    mean_read, mean_wanted = ((shares @ own)[:, None] * centres for own in (read, wanted))
    roots = np.sqrt(shares)[:, None]
    read, wanted = (read - mean_read) * roots, (wanted - mean_wanted) * roots
    scarcity = read.shape[2] * float(shares @ shares)
    checked = len(shares) // 4
    first, rest = _gram(read[:, checked:]), _gram(read[:, :checked])
    if scarcity < 1 and checked:
        residual = wanted - read @ weights.swapaxes(1, 2)
        weights = weights + _correction(_damped(first, scarcity), read, residual, checked)
    elif len(shares) > _FEWEST_FOR_A_GAIN:  # clipping shrinks all results, and that much shows
        given_back = read @ weights.swapaxes(1, 2)
        gain = ((given_back * wanted).sum() + 1e-30) / (np.square(given_back).sum() + 1e-30)
        weights = weights * np.clip(gain, 0.8, 1.25)
    by_channel = node.op_type in chip.by_channel
    hessian = _damped(first + rest, scarcity / 4)
    weights = on_grid_by_effect(weights, hessian, by_channel, chip.symmetric_weights)
    return weights, (mean_wanted - mean_read @ weights.swapaxes(1, 2)).ravel()


def _gram(rows: Array) -> Array:
    return np.asarray((rows[0].T @ rows[0])[None] if len(rows) == 1 else rows.swapaxes(1, 2) @ rows)


def _damped(gram: Array, more: float) -> Array:
    diagonal = np.einsum("gii->gi", damped := gram.copy())
    diagonal += (_DAMPING + more) * (diagonal + 0.1 * diagonal.mean(1, keepdims=True)) + 1e-20
    return damped


def _correction(gram: Array, read: Array, residual: Array, checked: int) -> Array:
    """It is fitted without the first rows, and taken as far as it also helps those."""
    change = np.linalg.solve(gram, read[:, checked:].swapaxes(1, 2) @ residual[:, checked:])
    effect = read[:, :checked] @ change
    helps = (effect * residual[:, :checked]).sum((1, 2)) / (np.square(effect).sum((1, 2)) + 1e-30)
    return np.asarray(change.swapaxes(1, 2) * np.clip(helps, 0, 1)[:, None, None])


def on_grid_by_effect(weights: Array, hessian: Array, by_channel: bool, symmetric: bool) -> Array:
    """Each weight's error moves those that are not rounded yet. The axes are group, output, input.

    The weights at the ends stay there, so that a compiler finds the same grid again.
    """
    axes = (2,) if by_channel else (0, 1, 2)
    low, high = weights.min(axes, keepdims=True), weights.max(axes, keepdims=True)
    step, first, last = (
        np.broadcast_to(own, (*weights.shape[:2], 1))
        for own in grid_of(low, high, symmetric=symmetric)
    )
    # The inputs that matter most go first, while many others can still make up for them.
    order = np.argsort(-np.einsum("gii->i", hessian))
    exact = np.ascontiguousarray((weights / step)[..., order].swapaxes(1, 2), np.float32)
    first, last = first.swapaxes(1, 2), last.swapaxes(1, 2)
    lows, highs = (
        np.where(exact >= last - 0.5, last, first),
        np.where(exact <= first + 0.5, first, last),
    )
    # With H = R R' and R upper triangular, a weight aims at itself plus shares of earlier errors.
    turned = hessian[:, order[::-1]][:, :, order[::-1]]
    factor = np.linalg.cholesky(turned)[:, ::-1, ::-1]
    factor = np.ascontiguousarray((factor / np.einsum("gii->gi", factor)[:, None]).swapaxes(1, 2))
    errors = np.zeros_like(exact)
    for start in range(0, len(order), _BLOCK):
        block = slice(start, start + _BLOCK)
        targets = exact[:, block] + factor[:, block, :start] @ errors[:, :start]
        for at in range(start, min(start + _BLOCK, len(order))):
            target = (
                targets[:, at - start] + (factor[:, at, None, start:at] @ errors[:, start:at])[:, 0]
            )
            errors[:, at] = exact[:, at] - np.clip(np.rint(target), lows[:, at], highs[:, at])
    return np.asarray(np.rint(exact - errors).swapaxes(1, 2)[..., np.argsort(order)] * step)
