"""Refusing a model in which a node cannot take its own inputs."""

import numpy as np
import onnx_ir as ir

from npufit.errors import NpufitError
from npufit.graph.ending import with_ends
from npufit.graph.lineage import origins
from npufit.graph.queries import given, spec_of, static_shape, subgraphs
from npufit.graph.shapes import objection
from npufit.graph.stepwise import evaluate
from npufit.tensors.spec import show_shape


def require_consistent(model: ir.Model, name: str) -> None:
    """`model` is simplified. onnxruntime has the last word, as it takes more than ONNX does."""
    for node in model.graph:
        inputs = [value for value in given(node.inputs) if value.const_value is None]
        shapes = [static_shape(value) for value in inputs]
        if not (reason := objection(node)) or None in shapes or any(subgraphs(node)):
            continue
        ones = {
            value: np.ones(shape or (), spec_of(value).dtype)
            for value, shape in zip(inputs, shapes, strict=True)
        }
        try:
            evaluate(model, node, ones)
        except NpufitError as error:
            seen = ", ".join(show_shape(static_shape(value)) for value in given(node.inputs))
            fix = "Check any --shape, or export the model again, or end it earlier with --outputs"
            raise NpufitError(
                f"node {origins(node)[0]!r} ({node.op_type}) of {name} cannot run on inputs "
                f"{seen}: {reason}. {with_ends(fix, model.graph, origins(node))}"
            ) from error
