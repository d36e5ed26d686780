"""The models that a decoder is built as: one for a token, and one for the start of a stream."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import CommonSubexpressionEliminationPass, DeduplicateInitializersPass

from npufit.analysis.decoder import Decoder, drop_unread_inputs
from npufit.applications.decoders.feeds import Feeds
from npufit.applications.decoders.padding import Padder
from npufit.applications.decoders.trace import PRODUCTS, Trace, network, refusal
from npufit.errors import NpufitError
from npufit.graph.edit import Editor
from npufit.graph.opsets.convert import WORKING_OPSET, convert
from npufit.graph.queries import (
    given,
    is_constant,
    made_by,
    name_of,
    opset_of,
    specs_of,
    static_shape,
)
from npufit.graph.section import depending_on, live_nodes
from npufit.graph.session import running
from npufit.graph.simplifying.simplify import simplify
from npufit.graph.work import is_view
from npufit.runtime.cache import NEW, PAST, axis_of, shape_at
from npufit.tensors.spec import Array, Sample, TensorSpec

_OLDEST_OPSET = 12
# No size is 1 at these lengths, which would hide what broadcasts.
_LENGTHS = (2, 3, 6)
_BEHIND_A_HEAD = {"Add", "Cast", "Div", "LogSoftmax", "Mul", "Softmax", "Tanh"}


@dataclass(frozen=True)
class Step:
    model: ir.Model
    length: str
    # Those that are no cache, in the original's shapes for one token.
    outputs: tuple[TensorSpec, ...]
    # The nodes with the original's true sizes, and the others before the first weights.
    control: list[str]


def for_one_token(model: ir.Model, specs: Sequence[TensorSpec]) -> ir.Model:
    """A copy in which only the cache's length is open."""
    model, by_name = model.clone(), {spec.name: spec for spec in specs}
    for value in model.graph.inputs:
        shape = by_name[name_of(value)].shape or ()
        value.shape = ir.Shape(1 if size in (NEW, None) else size for size in shape)
    simplify(model)
    drop_unread_inputs(model)
    return model


def make_step(decoder: Decoder, specs: Sequence[TensorSpec], max_length: int) -> Step:
    model, slots = for_one_token(decoder.step, specs), max_length - 1
    if opset_of(model) < _OLDEST_OPSET or any(node.op_type == "Attention" for node in model.graph):
        model, obstacles = convert(model, WORKING_OPSET)
        for obstacle in obstacles:
            raise NpufitError(
                f"--max-length: node {obstacle.nodes[0]!r} ({obstacle.operator}) cannot be "
                f"converted to opset {WORKING_OPSET}: {obstacle.reason}. Export the model at that "
                "opset."
            )
    names, feeds = {name_of(value) for value in model.graph.inputs}, Feeds(decoder)

    def feed(past: int) -> Sample:
        sample = feeds.at(specs, past, 1, seed=past, gaps=past % 2 == 1)
        return {name: array for name, array in sample.items() if name in names}

    lengths = sorted({*(min(length, max(slots, 3)) for length in _LENGTHS), max(slots, 2)})
    trace = Trace(model, lengths, feed)
    while _settle_branches(model, trace):
        trace = Trace(model, lengths, feed)
    for value in model.graph.outputs:
        if value.name not in decoder.pairs.values() and trace.growing_axes(value):
            raise NpufitError(
                f"--max-length: output {value.name!r} grows with the cache. Pair it with its "
                "input by --state INPUT=OUTPUT, or name the other outputs with --outputs."
            )
    caches, fixed = {*decoder.pairs, *decoder.kept}, model.clone()
    padder = Padder(fixed, trace, caches, slots)
    padder.pad(specs, decoder.pairs)
    simplify(fixed)
    DeduplicateInitializersPass(size_limit=4 * max_length + 1024)(fixed)
    CommonSubexpressionEliminationPass()(fixed)
    simplify(fixed)
    drop_unread_inputs(fixed)
    _require_same(model, fixed, padder, decoder.pairs, specs, feed, slots)
    outputs = tuple(
        s for s in specs_of(fixed.graph.outputs) if s.name not in decoder.pairs.values()
    )
    _scores_as_channels(fixed, [spec.name for spec in outputs])
    heavy = network(fixed.graph, caches)
    control = [name_of(node) for node in live_nodes(fixed.graph) if node.outputs[0] not in heavy]
    return Step(fixed, name_of(padder.length), outputs, control)


def _scores_as_channels(model: ir.Model, names: Container[str]) -> None:
    """Those outputs get the shape [rows, words, 1, 1], and a stream gives them their own again.

    A vocabulary has an odd size, and NPUs copy a row of such a size out on the CPU.
    """
    editor = Editor(model)
    for output in model.graph.outputs:
        node, shape = output.producer(), static_shape(output) or ()
        source = output
        while (link := source.producer()) and (is_view(link) or link.op_type in _BEHIND_A_HEAD):
            source = max(given(link.inputs), key=lambda value: not is_constant(value))
        if node and output.name in names and made_by(source, *PRODUCTS) and 0 < len(shape) < 4:
            draft = editor.draft(node)
            view = draft.op("Reshape", output, [math.prod(shape[:-1]), shape[-1], 1, 1])
            draft.replace_output(output, view)


def _settle_branches(model: ir.Model, trace: Trace) -> bool:
    """Takes the branch of each If that asks only about sizes, and gets one answer at any length."""
    editor, settled = Editor(model), False
    from_values = depending_on(model.graph, model.graph.inputs)
    for node in [other for other in model.graph if other.op_type == "If"]:
        condition = given(node.inputs)[0]
        line = None if condition in from_values else trace.value(condition)
        if line and not line[1].any():
            draft, settled = editor.draft(node), True
            node.replace_input_with(0, draft.constant(line[0].astype(bool)))
            draft.keep_node()
    if settled:
        simplify(model)
    return settled


def _require_same(
    model: ir.Model,
    fixed: ir.Model,
    padder: Padder,
    pairs: Mapping[str, str],
    specs: Sequence[TensorSpec],
    feed: Callable[[int], Sample],
    slots: int,
) -> None:
    """Names the first node that the padding changes. No list of operators could know them all."""
    made = {name_of(value): node for node in fixed.graph for value in given(node.outputs)}
    taps = {name_of(v): n for n in padder.mixers for v in given(n.outputs) if v.name in made}
    taps = {name: node for name, node in taps.items() if name not in pairs.values()}
    by_name, past = {spec.name: spec for spec in specs}, min(3, slots - 1) or 1
    sample = feed(past)
    with running(model, [*taps, *pairs.values()]) as runner:
        wanted = runner.run(sample)
    padded = {name_of(padder.length): np.array([past])}
    for name, array in sample.items():
        sizes = zip(shape_at(by_name[name], slots, 1), array.shape, strict=True)
        padded[name] = np.pad(array, [(0, a - b) for a, b in sizes]) if array.ndim else array
    with running(fixed, [*taps, *pairs.values()]) as runner:
        got = runner.run({name_of(value): padded[name_of(value)] for value in fixed.graph.inputs})
    for name, node in taps.items():
        if _differ(wanted[name], got[name]):
            raise refusal(node, "mixes the cache's slots in a way that padding changes")
    for name, output in pairs.items():
        if name not in sample or (axis := axis_of(by_name[name], PAST)) is None:
            continue
        if _differ(wanted[output], np.concatenate([sample[name], got[output]], axis)):
            raise NpufitError(
                f"--max-length: output {output!r} is not input {name!r} with the new token "
                "behind it. Check each --state."
            )


def _differ(wanted: Array, got: Array) -> bool:
    """By far more than rounding. The build's comparison is the judge of the rest."""
    if wanted.shape != got.shape or wanted.dtype.kind != "f":
        return not np.array_equal(wanted, got)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return not np.allclose(got, wanted, rtol=0, atol=0.02 * scale, equal_nan=True)
