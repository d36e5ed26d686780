"""How each tensor of a one-token decoder depends on the cache's length, from runs at several."""

from collections.abc import Callable, Container, Sequence

import numpy as np
import onnx_ir as ir

from npufit.errors import NpufitError
from npufit.graph.lineage import Names, origins
from npufit.graph.queries import given, name_of, static_shape
from npufit.graph.section import depending_on, live_nodes
from npufit.graph.session import running
from npufit.tensors.spec import Array, Sample

PRODUCTS = ("Conv", "Einsum", "Gemm", "MatMul", "MatMulInteger", "MatMulNBits", "QLinearMatMul")


def refusal(node: ir.Node, reason: str) -> NpufitError:
    return NpufitError(
        f"--max-length: node {(origins(node) or [node.name])[0]!r} ({node.op_type}) {reason}, so "
        "the cache cannot have a fixed size. Export the model with plain attention."
    )


def network(graph: ir.Graph, caches: Container[str]) -> set[ir.Value]:
    """The tensors behind the cache or behind a product with weights: the accelerator's work.

    The others are the control: positions, masks and the look-up of embeddings.
    """
    live = live_nodes(graph)
    changing = {*graph.inputs, *(value for node in live for value in node.outputs)}
    layers = {
        node
        for node in live
        if node.op_type in PRODUCTS
        for weights in given(node.inputs[:2])
        if weights not in changing and sum(size > 1 for size in static_shape(weights) or ()) > 1
    }
    return depending_on(graph, (value for value in graph.inputs if value.name in caches), layers)


class Trace:
    """The shapes of all tensors, and the values of small integer ones, at each of `lengths`."""

    def __init__(
        self, model: ir.Model, lengths: Sequence[int], feed: Callable[[int], Sample]
    ) -> None:
        self._lengths = np.array(lengths)
        copy = model.clone()
        graph, names = copy.graph, Names.of(copy)
        made = (value for node in live_nodes(graph) for value in given(node.outputs))
        tensors = [v for v in (*graph.inputs, *made) if not isinstance(v.type, ir.SequenceType)]
        self._shapes = {name_of(value): names.fresh("shape") for value in tensors}
        for value in tensors:
            output = ir.Value(name=self._shapes[name_of(value)])
            graph.append(ir.Node("", "Shape", [value], outputs=[output], name=names.fresh("tap")))
        small = [
            name_of(value)
            for value in tensors
            if value.producer() and value.dtype and not value.dtype.is_floating_point()
            if value.shape is None or len(value.shape) < 2 or static_shape(value)
        ]
        self._runs = []
        with running(copy, [*self._shapes.values(), *small]) as runner:
            for length in lengths:
                try:
                    self._runs.append(runner.run(feed(length)))
                except NpufitError as error:
                    raise NpufitError(
                        f"--max-length: the original does not run with {length + 1} tokens "
                        f"({error}). Give at most the length that the model was made for."
                    ) from error

    def shape(self, value: ir.Value) -> tuple[Array, Array] | None:
        """a and b, where the shape is a + b * length. None: it is no such line."""
        if name_of(value) not in self._shapes:  # a weight or a sequence
            fixed = np.array(static_shape(value) or (), np.int64)
            return fixed, 0 * fixed
        return self._line(self._shapes[name_of(value)])

    def value(self, value: ir.Value) -> tuple[Array, Array] | None:
        """The same of its values."""
        return self._line(name_of(value)) if name_of(value) in self._runs[0] else None

    def growing_axes(self, value: ir.Value) -> list[int]:
        line = self.shape(value)
        return [] if line is None else np.flatnonzero(line[1]).tolist()

    def _line(self, name: str) -> tuple[Array, Array] | None:
        arrays = [run[name].astype(np.int64) for run in self._runs]
        if len({array.shape for array in arrays}) > 1:
            return None
        slope = (arrays[1] - arrays[0]) // (self._lengths[1] - self._lengths[0])
        base = arrays[0] - slope * self._lengths[0]
        pairs = zip(arrays, self._lengths, strict=True)
        straight = all(np.array_equal(array, base + slope * length) for array, length in pairs)
        return (np.asarray(base), np.asarray(slope)) if straight else None
