"""A decoder's cache: which output feeds which input, and the branches of a merged decoder."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from npufit.errors import NpufitError, require_known
from npufit.graph.constants import pin_constants
from npufit.graph.cut import upstream
from npufit.graph.queries import given, is_constant, name_of, source_of, specs_of, static_shape
from npufit.graph.simplifying.simplify import drop_unused, simplify

_PAST = re.compile(r"past(_key_values)?")
_CACHE_WORD = re.compile(r"past|cache|kv|memory", re.IGNORECASE)


@dataclass(frozen=True)
class Decoder:
    # What runs when there is a cache, with the original's open sizes.
    step: ir.Model
    # What a merged decoder's first call computes for `kept`.
    start: ir.Model | None
    # As in runtime.cache.Cache.
    pairs: dict[str, str]
    kept: dict[str, str | None]
    flag: str | None


def named_pairs(graph: ir.Graph) -> dict[str, str]:
    """`past_key_values.X` goes with `present.X`, and `past_X` with `present_X`."""
    outputs = {name_of(value) for value in graph.outputs}
    return {
        name: output
        for name in map(name_of, graph.inputs)
        for output in (_PAST.sub("present", name, 1), name.replace("past", "present", 1))
        if output != name and output in outputs
    }


def max_length_hint(graph: ir.Graph) -> str | None:
    """For a model that looks like a decoder whose cache has an open size."""
    pairs, outputs = named_pairs(graph), [output.shape or () for output in specs_of(graph.outputs)]
    for spec in specs_of(graph.inputs):
        shape = spec.shape or ()
        alike = spec.name in pairs or (
            _CACHE_WORD.search(spec.name) and any(len(shape) == len(other) > 2 for other in outputs)
        )
        if alike and any(not isinstance(size, int) for size in shape[1:]):
            state = " and --state INPUT=OUTPUT for each part of it" * (spec.name not in pairs)
            return (
                f"{spec.name!r} looks like a decoder's cache that grows; to give it a fixed size, "
                f"run `npufit build` with --max-length N{state}"
            )
    return None


def read_decoder(model: ir.Model, states: Mapping[str, str]) -> Decoder:
    """`states` are the user's own pairs."""
    inputs, outputs = (list(map(name_of, s)) for s in (model.graph.inputs, model.graph.outputs))
    for side, names, known in (("input", states, inputs), ("output", states.values(), outputs)):
        for name in names:
            require_known(name, known, f"--state: the model has no {side}")
    pairs = named_pairs(model.graph) | dict(states)
    if not pairs:
        raise NpufitError(
            "--max-length: the model has no input past_key_values.X with an output present.X. "
            "Name each pair with --state INPUT=OUTPUT, or export the decoder with its cache."
        )
    flag = _flag(model.graph)
    step = _branch(model, flag, with_cache=True)
    made = {name_of(value): value for value in step.graph.outputs}
    still = {name: output for name, output in pairs.items() if _stays(made[output], name)}
    unpaired = (n for n in inputs if n.startswith("past_key_values.") and n not in pairs)
    kept: dict[str, str | None] = dict.fromkeys([*unpaired, *still])
    _end_at(step, [name for name in outputs if name not in still.values()])
    start = None
    if flag and still:
        start = _branch(model, flag, with_cache=False)
        _end_at(start, list(still.values()))
        kept |= still
    return Decoder(step, start, {n: o for n, o in pairs.items() if n not in still}, kept, flag)


def drop_unread_inputs(model: ir.Model) -> None:
    for value in [tensor for tensor in model.graph.inputs if not tensor.uses()]:
        model.graph.inputs.remove(value)


def _flag(graph: ir.Graph) -> str | None:
    """The one flag that chooses between whole decoders."""
    for node in upstream(graph.outputs):
        if node.op_type == "If" and any(value.is_graph_output() for value in node.outputs):
            condition = source_of(given(node.inputs)[0], "Cast", "Identity", "Reshape", "Squeeze")
            if condition.is_graph_input() and static_shape(condition) in ((), (1,)):
                return name_of(condition)
    return None


def _branch(model: ir.Model, flag: str | None, *, with_cache: bool) -> ir.Model:
    branch = model.clone()
    if flag:
        pin_constants(branch.graph, {flag: with_cache})
    simplify(branch)
    return branch


def _stays(output: ir.Value, name: str) -> bool:
    """Whether the step hands this cache back unchanged, or a placeholder for it."""
    source = source_of(output, "Identity")
    return is_constant(source) or source.name == name


def _end_at(model: ir.Model, names: list[str]) -> None:
    for value in [tensor for tensor in model.graph.outputs if tensor.name not in names]:
        model.graph.outputs.remove(value)
    drop_unused(model)
