"""The inputs that decide an If or a Loop, and that `--constant` could pin."""

import onnx_ir as ir

from npufit.analysis.flags import flags_of
from npufit.graph.cut import free_inputs, upstream
from npufit.graph.queries import constant, given, name_of


def constant_advice(node: ir.Node) -> str | None:
    """None: it is another node, or more than flags decide it."""
    controls = given(node.inputs[: {"If": 1, "Loop": 2}.get(node.op_type, 0)])
    nodes = upstream(controls)
    free = [v for v in (*free_inputs(nodes), *controls) if not v.producer() and constant(v) is None]
    if not free or any(value.graph is None or value not in flags_of(value.graph) for value in free):
        return None
    options = " ".join(f"--constant {name_of(v)}={_example(v)}" for v in dict.fromkeys(free))
    return f"give the value that you use, as in {options}; the {node.op_type} then goes away"


def _example(flag: ir.Value) -> str:
    if flag.dtype == ir.DataType.BOOL:
        return "true"
    compared = (
        array
        for node in flag.consumers()
        if node.op_type == "Equal"
        for array in map(constant, node.inputs)
        if array is not None and array.size == 1
    )
    return next((str(array.item()) for array in compared), "N")
