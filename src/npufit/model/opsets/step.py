"""What a conversion step is."""

from collections.abc import Callable

import onnx_ir as ir

from npufit.model.edit import Draft

# Either edits the node and returns None, or returns the tensor that replaces its output.
Step = Callable[[Draft], ir.Value | None]


def drop(name: str) -> Step:
    def step(new: Draft) -> None:
        new.node.attributes.pop(name, None)

    return step
