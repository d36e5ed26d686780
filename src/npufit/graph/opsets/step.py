"""What a conversion step is."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from npufit.graph.edit import Draft

# Either edits the node and returns None, or returns the tensor that replaces its output.
Step = Callable[[Draft], ir.Value | None]

# Returns what stands for the node's outputs, or None to leave the node as it is.
Form = Callable[[Draft], ir.Value | Sequence[ir.Value] | None]
# Those whose axes became an input at opset 18. ReduceSum's did at 13.
REDUCTIONS = tuple(
    f"Reduce{name}"
    for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
)


def drop(name: str) -> Step:
    def step(new: Draft) -> None:
        new.node.attributes.pop(name, None)

    return step
