"""Types of the commands' arguments. They are here so that naming one imports no ONNX."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Node:
    """A node of the user's model, as a placement function sees it."""

    name: str
    op_type: str


# A path, or a PyTorch module or exported program.
Model = str | os.PathLike[str] | Any
Place = str | Sequence[str] | Mapping[str, str] | Callable[[Node], str | None]
Shapes = Mapping[str, Sequence[int]]
# A name may also have a list of shapes, one for each entry of the bundle.
SeveralShapes = Mapping[str, Sequence[int] | Sequence[Sequence[int]]]
# By input name: a number, numbers, an array, or the path of a .npy.
Constants = Mapping[str, Any]
# One task for every output, entries such as "OUTPUT=mask", or a mapping.
Tasks = str | Sequence[str] | Mapping[str, str]
