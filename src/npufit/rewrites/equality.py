"""Whether a drafted rewrite equals what it replaces, on that subgraph alone."""

import onnx_ir as ir

from npufit.model.cut import excerpt, free_inputs, upstream
from npufit.model.edit import Draft
from npufit.model.io import to_proto
from npufit.model.seeded import seeded_samples
from npufit.tensors.compare import Answer, compare
from npufit.tensors.spec import Sample

_ROUNDING = {ir.DataType.FLOAT16: 4e-3}
_FLOAT32_ROUNDING = 2e-5


def is_equal(draft: Draft, result: ir.Value, opsets: dict[str, int]) -> bool:
    output = draft.node.outputs[0]
    boundary = free_inputs(draft.nodes) if draft.nodes else [result]
    old_nodes = upstream([output], stop=boundary)
    inputs = list(dict.fromkeys([*boundary, *free_inputs(old_nodes)]))
    old = excerpt(old_nodes, inputs, [output], opsets)
    new = excerpt(draft.nodes, inputs, [result], opsets)
    samples = seeded_samples(old.graph, 2)
    try:
        wanted, got = _run(old, samples), _run(new, samples)
    except Exception:  # what onnxruntime cannot run cannot be shown equal
        return False
    tolerance = _ROUNDING.get(output.dtype or ir.DataType.FLOAT, _FLOAT32_ROUNDING)
    return compare([Answer(each) for each in wanted], got, tolerance, "onnxruntime").agrees


def _run(model: ir.Model, samples: list[Sample]) -> list[Sample]:
    from npufit.runtime.onnxruntime_executor import open_session

    session = open_session(to_proto(model).SerializeToString(), optimise=False)
    return [{"result": session.run(None, sample)[0]} for sample in samples]
