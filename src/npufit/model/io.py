"""Reading and writing ONNX files."""

from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from npufit.errors import NpufitError, summary
from npufit.model.graph import given, in_memory, name_of, opset_of
from npufit.model.lineage import make_names_unique, record_origins

OLDEST_OPSET = 7
# Protocol buffers end at 2 GiB; the rest is left for the graph.
_MOST_BYTES_IN_ONE_FILE = 1900 << 20
_IR_VERSION_WITH_PLAIN_WEIGHTS = 4
_NOT_MODELS = {
    b"version https://git-lfs": "is a Git LFS pointer. Run `git lfs pull` to get the model.",
    b"<": "is a web page. Download the raw file.",
    b"PK": "is a zip archive, and no model. Give the model's own file.",
}


@dataclass(frozen=True)
class ModelFile:
    model: ir.Model
    # The model's own file first, then its external data.
    files: tuple[Path, ...]


def load_model(path: Path) -> ModelFile:
    """The file's graph in order, with unique names and lineage. External weights stay on disk."""
    if not path.is_file():
        raise NpufitError(f"{path} is not a file. Give the path of a model, or a SavedModel.")
    model = _parse(path)
    if opset_of(model) < OLDEST_OPSET:
        raise NpufitError(
            f"{path} has opset {opset_of(model)}, and npufit reads {OLDEST_OPSET} and later. "
            "Export it again, or raise it with onnx.version_converter."
        )
    files = (path, *_external_files(model, path))
    ir.external_data.set_base_dir(model.graph, path.absolute().parent)
    # Old exporters list the weights as inputs.
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    model.graph.inputs.clear()
    model.graph.inputs.extend(inputs)
    _require_sound(model, path)
    _free_negative_sizes(model)
    make_names_unique(model)
    return ModelFile(model, files)


def _parse(path: Path) -> ir.Model:
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.graph.output or not proto.opset_import:
        with path.open("rb") as file:
            start = file.read(64).lstrip()
        causes = (cause for prefix, cause in _NOT_MODELS.items() if start.startswith(prefix))
        default = "is empty, cut short or no ONNX model. Export or copy it again."
        raise NpufitError(f"{path} {next(causes, default)}")
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause = summary(error.__cause__ or error)
        raise NpufitError(f"{path} is no valid ONNX model ({cause}). Export it again.") from error
    # "ai.onnx" is another spelling of the default domain.
    model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx", OLDEST_OPSET))
    # onnx_ir invents names for unnamed nodes, and those would mean nothing to the user.
    for node, node_proto in zip(model.graph, proto.graph.node, strict=True):
        node.name = node_proto.name or name_of(given(node.outputs)[0])
    record_origins(model)
    return model


def _external_files(model: ir.Model, path: Path) -> list[Path]:
    ends: dict[Path, int] = {}
    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(tensor := value.const_value, ir.ExternalTensor):
                location = Path(tensor.location)
                if location.is_absolute() or ".." in location.parts:
                    raise NpufitError(
                        f"{path} keeps weights in {location}, outside its folder. "
                        "Save the model again with its data beside it."
                    )
                file = path.parent / location
                ends[file] = max(ends.get(file, 0), (tensor.offset or 0) + tensor.nbytes)
    for file, end in ends.items():
        if not file.is_file() or file.stat().st_size < end:
            raise NpufitError(
                f"{file} holds the model's weights, and is missing or cut short. "
                f"Copy it whole to the folder of {path.name}."
            )
    return list(ends)


def _free_negative_sizes(model: ir.Model) -> None:
    """Paddle's and TensorFlow's exporters write -1 for a symbolic size."""
    made = (value for node in model.graph.all_nodes() for value in node.outputs)
    for value in (*model.graph.inputs, *made):
        if value.shape is not None and -1 in value.shape:
            value.shape = ir.Shape(None if size == -1 else size for size in value.shape)


def _require_sound(model: ir.Model, path: Path) -> None:
    sources = {*model.graph.inputs, *model.graph.initializers.values()}
    used = [value for node in model.graph for value in given(node.inputs)]
    for value in (*used, *model.graph.outputs):
        if value.producer() is None and value not in sources:
            raise NpufitError(f"{path} uses {value.name!r}, which nothing makes. Export it again.")
    try:
        model.graph.sort()
    except ValueError as error:
        raise NpufitError(f"the nodes of {path} form a cycle. Export it again.") from error


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """With all its weights inside, at the lowest IR version that its opset allows."""
    return ir.serde.serialize_model(_self_contained(model))


def save_model(model: ir.Model, path: Path) -> list[Path]:
    """Writes one file, or two past 2 GB. Returns them, the model's own last."""
    weights = (
        value.const_value for graph in model.graphs() for value in graph.initializers.values()
    )
    if sum(tensor.nbytes for tensor in weights if tensor is not None) <= _MOST_BYTES_IN_ONE_FILE:
        path.write_bytes(to_proto(model).SerializeToString())
        return [path]
    data = path.with_name(f"{path.name}.data")
    ir.save(_self_contained(model), path, format="protobuf", external_data=data.name)
    return [data, path]


def _self_contained(model: ir.Model) -> ir.Model:
    model = model.clone()
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = in_memory(value.const_value)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset_of(model))])
    model.ir_version = max(needed, 8 if model.functions else _IR_VERSION_WITH_PLAIN_WEIGHTS)
    return model
