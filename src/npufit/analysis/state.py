"""Outputs that an application feeds back as inputs."""

import re
from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from npufit.errors import NpufitError, require_known
from npufit.graph.queries import name_of, specs_of
from npufit.tensors.spec import TensorSpec, show_shape

_BEFORE_OR_AFTER = (
    r"in|input|out|output|new|next|old|prev|previous|past|present|init|initial|last|n|0"
)
_STATE_WORDS = r"state|states|cache|caches|memory|mem|hidden|context|history|h|c|hx|cx"


def open_state(graph: ir.Graph, state: Mapping[str, str]) -> list[ir.Value]:
    names = state if isinstance(state, Mapping) else ()
    return [v for v in graph.inputs if v.name in names and v.shape and v.shape.is_dynamic()]


def pin_state_batch(graph: ir.Graph, state: Mapping[str, str]) -> None:
    """A state's one open size is the batch, on any axis. `require_state` notices a wrong guess."""
    others = (tensor.shape for tensor in graph.inputs if name_of(tensor) not in state)
    batch = next((other[0] for other in others if other and isinstance(other[0], int)), 1)
    for value in open_state(graph, state):
        sizes = list(value.shape or ())
        if sum(not isinstance(size, int) for size in sizes) == 1:
            value.shape = ir.Shape(size if isinstance(size, int) else batch for size in sizes)


def require_state(graph: ir.Graph, state: Mapping[str, str]) -> None:
    if not isinstance(state, Mapping):
        raise NpufitError(f"state is {state!r}. Give outputs by input name, as {{'h': 'h_out'}}.")
    inputs, outputs = (
        {spec.name: spec for spec in specs_of(side)} for side in (graph.inputs, graph.outputs)
    )
    for name, result in state.items():
        if name not in inputs and name in outputs and result in inputs:
            raise NpufitError(f"--state takes the input first. Give --state {result}={name}")
        require_known(name, inputs, "--state: the model has no input")
        require_known(result, outputs, "--state: the model has no output")
        if [*state.values()].count(result) > 1:
            raise NpufitError(
                f"--state names the output {result!r} twice. Give each input its own."
            )
        before, after = inputs[name], outputs[result]
        if before.static_shape is None:
            raise NpufitError(
                f"--state: input {name!r} is {show_shape(before.shape)}. Pin its sizes with "
                "--shape, or give --max-length if it is a cache that grows."
            )
        if not _can_feed(after, before):
            raise NpufitError(
                f"--state: output {result!r} is {after.dtype} {show_shape(after.shape)}, so it "
                f"cannot be input {name!r}, {before.dtype} {show_shape(before.shape)}. Pair "
                "tensors of one type and shape, or give --max-length for a cache that grows."
            )


def likely_state(graph: ir.Graph) -> dict[str, str]:
    """Pairs of one type and shape, whose names differ only in words such as `in` and `out`."""
    inputs, outputs, pairs = specs_of(graph.inputs), specs_of(graph.outputs), {}
    for before in inputs:
        stem = _stem(before.name)
        alike = [s for s in outputs if stem and _stem(s.name) == stem and _may_feed(s, before)]
        # A model's one input and one output, such as x_in and x_out, are seldom a state.
        plain = len(inputs) > 1 and len(outputs) > 1
        if len(alike) == 1 and (plain or any(re.fullmatch(_STATE_WORDS, word) for word in stem)):
            pairs[before.name] = alike[0].name
    return pairs if len({*pairs.values()}) == len(pairs) < len(inputs) else {}


def state_options(graph: ir.Graph) -> str:
    return " ".join(f"--state {name}={result}" for name, result in likely_state(graph).items())


def _stem(name: str) -> list[str]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]|\d+", re.sub(r"^([hc])[n0]$", r"\1", name))
    return [word.lower() for word in words if not re.fullmatch(_BEFORE_OR_AFTER, word.lower())]


def _can_feed(output: TensorSpec, spec: TensorSpec) -> bool:
    return output.dtype == spec.dtype and output.takes(spec.static_shape or ())


def _may_feed(output: TensorSpec, spec: TensorSpec) -> bool:
    """An open size of the input may yet be pinned to the output's."""
    before, after = spec.shape or (), output.shape or ()
    if len(before) == len(after):
        sizes = (a if isinstance(a, int) else b for a, b in zip(before, after, strict=True))
        spec = replace(spec, shape=tuple(size if isinstance(size, int) else 1 for size in sizes))
    return _can_feed(output, spec)
