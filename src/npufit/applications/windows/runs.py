"""The shapes that a model's tensors take on some samples. Inference cannot tell them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from npufit.errors import NpufitError, summary
from npufit.graph.declined import Declined, need
from npufit.graph.io import to_proto
from npufit.graph.lineage import Names
from npufit.graph.queries import attribute, constant, given, input_at, name_of
from npufit.graph.section import depending_on, live_nodes
from npufit.graph.work import count_operations
from npufit.runtime.onnxruntime_executor import open_session
from npufit.tensors.spec import Array, Sample

Shape = tuple[int, ...]
_MOST_VALUES_KEPT = 64


class Runs:
    """Also keeps the small tensors that are computed from shapes alone."""

    def __init__(self, model: ir.Model) -> None:
        graph, names = model.graph, Names.of(model)
        made = (value for node in graph for value in given(node.outputs))
        self._values = [v for v in (*graph.inputs, *made) if isinstance(v.type, ir.TensorType)]
        self.data = depending_on(graph, graph.inputs)
        self.live = {*graph.inputs, *(v for node in live_nodes(graph) for v in node.outputs)}
        self._sized = [v for v in self._values if v in self.live and v not in self.data]
        proto = to_proto(model)
        self._asked = [names.fresh("shape") for _ in self._values]
        proto.graph.node.extend(
            onnx.helper.make_node("Shape", [name_of(value)], [name])
            for value, name in zip(self._values, self._asked, strict=True)
        )
        self._asked += map(name_of, self._sized)
        del proto.graph.output[:]
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._asked)
        try:
            self._session = open_session(proto.SerializeToString(), optimise=False)
        except Exception as error:  # onnxruntime's errors share no base class
            raise Declined(f"onnxruntime cannot load it ({summary(error)})") from error
        self.samples: list[Sample] = []
        self._shapes: list[dict[ir.Value, Shape]] = []
        self._small: list[dict[ir.Value, Array]] = []

    def add(self, sample: Sample) -> None:
        try:
            arrays = self._session.run(self._asked, sample)
        except Exception as error:
            raise NpufitError(summary(error)) from error
        count = len(self._values)
        shapes = (tuple(array.tolist()) for array in arrays[:count])
        self._shapes.append(dict(zip(self._values, shapes, strict=True)))
        sized = zip(self._sized, arrays[count:], strict=True)
        self._small.append({value: a for value, a in sized if a.size <= _MOST_VALUES_KEPT})
        self.samples.append(sample)

    def shapes(self, value: ir.Value) -> list[Shape]:
        """One for each run."""
        if value.const_value is not None:
            return [tuple(value.const_value.shape.numpy())] * len(self.samples)
        need(value in self._shapes[0], "it works on a sequence")
        return [shape[value] for shape in self._shapes]

    def shape(self, value: ir.Value) -> Shape:
        """In the first run."""
        return self.shapes(value)[0]

    def open_axes(self, value: ir.Value) -> list[int]:
        shapes = self.shapes(value)
        need(len({*map(len, shapes)}) == 1, "the rank of its tensors changes")
        return [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len({*sizes}) > 1]

    def axis(self, value: ir.Value) -> int:
        """Its one open axis."""
        axes = self.open_axes(value)
        need(axes, "it works along the whole length")
        need(len(axes) == 1, "its tensors have several open axes")
        return axes[0]

    def lengths(self, value: ir.Value, axis: int | None = None) -> tuple[int, ...]:
        axis = self.axis(value) if axis is None else axis
        return tuple(shape[axis] for shape in self.shapes(value))

    def is_steady(self, value: ir.Value) -> bool:
        """Whether it comes from shapes alone, and is the same in every run."""
        seen = [run.get(value) for run in self._small]
        return all(a is not None and np.array_equal(a, seen[0]) for a in seen)  # type: ignore[arg-type]

    def setting(self, node: ir.Node, place: int, name: str) -> list[Any] | None:
        """An operand as a list in each run. Older opsets have it as the attribute `name`."""
        value = input_at(node, place)
        fixed = attribute(node, name) if value is None or not value.name else constant(value)
        if fixed is not None:
            return [np.ravel(fixed).tolist()] * len(self.samples)
        if value is None or not value.name:
            return None
        need(all(value in run for run in self._small), f"the data decide its {name}")
        return [run[value].ravel().tolist() for run in self._small]

    def steady_setting(self, node: ir.Node, place: int, name: str) -> Any:
        seen = self.setting(node, place, name) or [None]
        need(all(other == seen[0] for other in seen), f"the length decides its {name}")
        return seen[0]

    def work(self, nodes: Iterable[ir.Node], run: int) -> int:
        """Their operations in one run."""
        nodes, shapes = list(nodes), self._shapes[run]
        values = {t for node in nodes for t in given([*node.inputs, *node.outputs]) if t in shapes}
        inferred = {value: value.shape for value in values}
        for value in values:
            value.shape = ir.Shape(shapes[value])
        try:
            return count_operations(nodes)
        finally:
            for value, shape in inferred.items():
                value.shape = shape

    def total_work(self, nodes: Iterable[ir.Node], count: int | None = None) -> int:
        """In the first `count` runs, or in all."""
        nodes = list(nodes)
        return sum(self.work(nodes, run) for run in range(len(self.samples))[:count])
