"""The files beside a model that hold its weights."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from npufit.errors import NpufitError


class ExternalData:
    """Each of `files` is whole, and in the model's folder."""

    def __init__(self, model: onnx.ModelProto, path: Path) -> None:
        self._tensors: dict[Path, list[onnx.TensorProto]] = defaultdict(list)
        bodies = (node for function in model.functions for node in function.node)
        for tensor in (*_in_graph(model.graph), *_in_nodes(bodies)):
            if onnx.external_data_helper.uses_external_data(tensor):
                self._tensors[path.parent / _location(tensor).value].append(tensor)
        self.files = list(self._tensors)
        # A download cache makes both the model and its data links into one other folder.
        homes = {path.parent.resolve(), path.resolve().parent}
        for file, tensors in self._tensors.items():
            if not any(file.resolve().is_relative_to(home) for home in homes):
                raise NpufitError(
                    f"{path} keeps weights in {file}, which leads outside its folder. "
                    "Put the data itself beside the model."
                )
            if not file.is_file() or file.stat().st_size < max(map(_end, tensors)):
                raise NpufitError(
                    f"{file} holds the model's weights, and is missing or incomplete. Copy it "
                    f"again to the folder of {path.name}."
                )
        self.folder = Path(os.path.commonpath([d.resolve().parent for d in self.files or [path]]))

    def follow_links(self, *, absolute: bool) -> None:
        """Readers refuse links, so the tensors get the real paths: absolute, or from `folder`."""
        for file, tensors in self._tensors.items():
            real = file.resolve() if absolute else file.resolve().relative_to(self.folder)
            for tensor in tensors:
                _location(tensor).value = str(real)


def map_external_data(graphs: Iterable[ir.Graph], nodes: Iterable[ir.Node]) -> None:
    """Makes each external tensor a view of its file, which then serialises with its data.

    onnx_ir maps the whole file once for each tensor, and runs out of addresses or open files.
    """
    whole = cache(lambda path: np.memmap(path, np.uint8, "r"))

    def view(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        if tensor.dtype.bitwidth < 8 or not tensor.size:
            array = tensor.numpy().copy()
            tensor.release()
        else:
            data, shape = whole(tensor.path), tensor.shape.numpy()
            array = np.ndarray(shape, tensor.dtype.numpy(), data, tensor.offset or 0)
        return ir.Tensor(array, dtype=tensor.dtype, name=tensor.name)

    for value in (initializer for graph in graphs for initializer in graph.initializers.values()):
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = view(value.const_value)
    for node in nodes:
        for name, attr in node.attributes.items():
            if isinstance(attr.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(name, view(attr.value))


def _in_graph(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for tensor in graph.sparse_initializer:
        yield from (tensor.values, tensor.indices)
    yield from _in_nodes(graph.node)


def _in_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for attr in (attribute for node in nodes for attribute in node.attribute):
        yield from [attr.t] if attr.HasField("t") else attr.tensors
        for graph in [attr.g] if attr.HasField("g") else attr.graphs:
            yield from _in_graph(graph)


def _location(tensor: onnx.TensorProto) -> onnx.StringStringEntryProto:
    # Readers take the last of several.
    found = [entry for entry in tensor.external_data if entry.key == "location"]
    return found[-1] if found else onnx.StringStringEntryProto()


def _end(tensor: onnx.TensorProto) -> int:
    described = ir.serde.deserialize_tensor(tensor)
    assert isinstance(described, ir.ExternalTensor)
    return (described.offset or 0) + described.nbytes
