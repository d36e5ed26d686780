"""The inputs that decide an If or a Loop, and that `--constant` could pin."""

import onnx_ir as ir

from npufit.analysis.flags import flags_of
from npufit.graph.cut import free_inputs, upstream
from npufit.graph.queries import constant, given, name_of


def constant_advice(node: ir.Node) -> str | None:
    """None: it is another node, or more than flags decide it."""
    controls = given(node.inputs[: {"If": 1, "Loop": 2}.get(node.op_type, 0)])
    nodes = upstream(controls)
    free = [e for e in (*free_inputs(nodes), *controls) if not e.producer() and constant(e) is None]
    if not free or any(e.graph is None or e not in flags_of(e.graph) for e in free):
        return None
    options = " ".join(f"--constant {name_of(e)}={_example(e)}" for e in dict.fromkeys(free))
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
    return next((str(each.item()) for each in compared), "N")
