"""Reading and writing ONNX files."""

import codecs
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from npufit import progress
from npufit.errors import NpufitError, summary
from npufit.graph.external import ExternalData, map_external_data
from npufit.graph.lineage import make_names_unique, record_origins
from npufit.graph.queries import constant, given, is_negative, name_of, opset_of, subgraphs
from npufit.graph.serializing import in_pieces
from npufit.graph.size_limits import TOO_DEEP, require_bounded, require_bounded_graph
from npufit.graph.zip_map import unzip_outputs

OLDEST_OPSET = 7
# Protocol buffers end at 2 GiB; the rest is left for the graph.
_MOST_BYTES_IN_ONE_FILE = 1900 << 20
_FEWEST_BYTES_FOR_PIECES = 16 << 20
_IR_VERSION_WITH_PLAIN_WEIGHTS = 4
_NOT_MODELS = {
    b"version https://git-lfs": "is a Git LFS pointer. Run `git lfs pull` to get the model.",
    b"<": "is a web page. Download the raw file.",
    b"\x1f\x8b": "is compressed with gzip. Unpack it with `gunzip --keep`, and give that file.",
    b"PK": "is a zip archive, not a model. Unpack it, and give the model's file.",
}


@dataclass(frozen=True)
class ModelFile:
    model: ir.Model
    # The model's own file first, then its external data.
    files: tuple[Path, ...]
    # Outputs that the file has as dictionaries.
    unzipped: tuple[str, ...]


def load_model(path: Path) -> ModelFile:
    """The file's graph in order, with unique names and lineage. External weights stay on disk."""
    if not path.is_file():
        raise NpufitError(f"{path} is not a file. Give the path of a model, or a SavedModel.")
    proto = _parse(path)
    require_bounded_graph(proto, path)
    unzipped = unzip_outputs(proto)
    try:
        with progress.silenced("onnx_ir.serde"):  # it warns of what is refused here anyway
            external = ExternalData(proto, path)
            external.follow_links(absolute=True)
            model = _deserialize(proto)
    except (ir.serde.SerdeError, TypeError, ValueError) as error:
        cause = summary(error.__cause__ or error)
        raise NpufitError(
            f"{path} is not a valid ONNX model ({cause}). Export it again."
        ) from error
    if opset_of(model) < OLDEST_OPSET:
        raise NpufitError(
            f"{path} has opset {opset_of(model)}, and npufit reads {OLDEST_OPSET} and later. "
            "Export it again, or raise it with onnx.version_converter."
        )
    # Old exporters list the weights as inputs.
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    model.graph.inputs.clear()
    model.graph.inputs.extend(inputs)
    _require_sound(model, path)
    _free_negative_sizes(model)
    make_names_unique(model)
    return ModelFile(model, (path, *external.files), tuple(unzipped))


def _parse(path: Path) -> onnx.ModelProto:
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise NpufitError(f"{path} {TOO_DEEP}") from error
        proto = onnx.ModelProto()
    if not proto.graph.output or not proto.opset_import:
        with path.open("rb") as file:
            start = file.read(64).removeprefix(codecs.BOM_UTF8).lstrip()
        if start[4:8] == b"ORTM":
            raise NpufitError(
                f"{path} is in onnxruntime's own ORT format, which no compiler takes. Give the "
                ".onnx file that it was made from."
            )
        causes = (cause for prefix, cause in _NOT_MODELS.items() if start.startswith(prefix))
        default = "is empty, incomplete, or not an ONNX model. Export or copy it again."
        raise NpufitError(f"{path} {next(causes, default)}")
    return proto


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    model = ir.serde.deserialize_model(proto)
    # "ai.onnx" is another spelling of the default domain.
    model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx", OLDEST_OPSET))
    bodies = (node for function in model.functions.values() for node in function.all_nodes())
    nodes = [*model.graph.all_nodes(), *bodies]
    for node in nodes:
        _check_node(node)
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    for graph in graphs:
        for value in graph.initializers.values():
            require_bounded(value)
    map_external_data(graphs, nodes)
    for graph in graphs:
        for value in graph.initializers.values():
            constant(value)  # raises where the data do not fill the shape
    # onnx_ir invents names for unnamed nodes, and those would mean nothing to the user.
    for node, node_proto in zip(model.graph, proto.graph.node, strict=True):
        node.name = node_proto.name or name_of(given(node.outputs)[0])
    record_origins(model)
    return model


def _check_node(node: ir.Node) -> None:
    if not given(node.outputs):
        raise ValueError(f"a {node.op_type} node has no output")
    tensors = map(name_of, given([*node.inputs, *node.outputs]))
    for name in (*tensors, name_of(node), node.op_type, node.domain, *node.attributes):
        if not isinstance(name, str):
            raise ValueError(f"the name {name!r} is not UTF-8")
    for name, attr in node.attributes.items():
        if attr.type == ir.AttributeType.UNDEFINED:
            raise ValueError(f"the attribute {name} of a {node.op_type} node has no type")


def _free_negative_sizes(model: ir.Model) -> None:
    """Paddle's and TensorFlow's exporters write -1 for a symbolic size."""
    made = (value for node in model.graph.all_nodes() for value in node.outputs)
    for value in (*model.graph.inputs, *made):
        if value.shape is not None and any(map(is_negative, value.shape)):
            value.shape = ir.Shape(None if is_negative(size) else size for size in value.shape)


def _require_sound(model: ir.Model, path: Path) -> None:
    sources = {*model.graph.inputs, *model.graph.initializers.values()}
    used = [value for node in model.graph for value in given(node.inputs)]
    for value in (*used, *model.graph.outputs):
        if value.producer() is None and value not in sources:
            raise NpufitError(
                f"{path} reads the tensor {value.name!r}, which no node computes. Export it again."
            )
    try:
        model.graph.sort()
    except ValueError as error:
        raise NpufitError(f"the nodes of {path} form a cycle. Export it again.") from error


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """At the lowest IR version that its opset allows."""
    _lower_ir_version(model)
    return ir.serde.serialize_model(model)


def plain_session(model: ir.Model, threads: int | None = None) -> Any:
    """onnxruntime's, with no graph optimisation. Its errors share no base class."""
    from npufit.runtime.onnxruntime_executor import open_session

    return open_session(to_proto(model).SerializeToString(), optimise=False, threads=threads)


def save_model(model: ir.Model, path: Path) -> list[Path]:
    """Writes one file, or two past 2 GB. Returns them, the model's own last."""
    weights = (
        value.const_value for graph in model.graphs() for value in graph.initializers.values()
    )
    size = sum(tensor.nbytes for tensor in weights if tensor is not None)
    _lower_ir_version(model)
    if size <= _MOST_BYTES_IN_ONE_FILE:
        small = size < _FEWEST_BYTES_FOR_PIECES  # then it is quicker in one piece
        with path.open("wb") as file:
            file.writelines([to_proto(model).SerializeToString()] if small else in_pieces(model))
        return [path]
    data = path.with_name(f"{path.name}.data")
    ir.save(model, path, format="protobuf", external_data=data.name)
    return [data, path]


def _lower_ir_version(model: ir.Model) -> None:
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset_of(model))])
    model.ir_version = max(needed, 8 if model.functions else _IR_VERSION_WITH_PLAIN_WEIGHTS)
