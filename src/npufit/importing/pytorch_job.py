"""The calls to PyTorch, for a worker or for this process. It imports nothing of npufit."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np


class Exported:
    """A program from `torch.export`."""

    def __init__(self, program: Any, file: Path) -> None:
        import torch
        from torch.utils import _pytree as tree

        # A dict's keys name its outputs.
        places = tree.tree_unflatten(
            range(program.call_spec.out_spec.num_leaves), program.call_spec.out_spec
        )
        plain = isinstance(places, dict) and all(isinstance(p, int) for p in places.values())
        names = [*map(str, places)] if plain else None
        made = torch.onnx.export(program, dynamo=True, verbose=False, output_names=names)
        assert made is not None
        made.save(file, external_data=True)
        graph = made.model.graph
        self._inputs, self.outputs = (
            [spec.name for spec in side] for side in (graph.inputs, graph.outputs)
        )
        self._module, self._structure = program.module(), program.call_spec.in_spec
        given = (
            spec for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"
        )
        self._arguments = [spec.arg for spec in given]

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        import torch
        from torch.utils import _pytree as tree

        tensors = (torch.tensor(feeds[name]) for name in self._inputs)
        leaves = [a.value if hasattr(a, "value") else next(tensors) for a in self._arguments]
        arguments, keywords = tree.tree_unflatten(leaves, self._structure)
        with torch.no_grad():
            made = tree.tree_leaves(self._module(*arguments, **keywords))
        arrays = [tensor.detach().numpy() for tensor in made if isinstance(tensor, torch.Tensor)]
        return dict(zip(self.outputs, arrays, strict=False))


class PytorchJob:
    def convert(self, file: str, paths: list[str], **_: object) -> None:
        sys.path += paths
        # Without this, PyTorch falls back to running a pickle's code.
        os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
        os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
        import torch

        with Path(file).open("rb") as opened:
            self._exported = Exported(torch.export.load(opened), Path("model.onnx"))
        Path("facts.json").write_text("{}")

    def simulate(self, inputs: str, outputs: str, names: list[str]) -> None:
        with np.load(inputs) as archive:
            made = self._exported.run(dict(zip(names, archive.values(), strict=True)))
        Path("out.json").write_text(json.dumps([*made]))
        np.savez(outputs, *made.values())


JOB = PytorchJob
