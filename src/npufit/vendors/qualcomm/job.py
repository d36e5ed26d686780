"""The calls to onnxruntime-qnn. This runs in its environment, and imports nothing of npufit."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import onnxruntime_qnn as qnn
from onnxruntime.quantization import QuantType, quantize
from onnxruntime.quantization.execution_providers.qnn import (
    get_qnn_qdq_config,
    qnn_preprocess_model,
)

ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())

_WARNINGS, _SCALES = 2, "npufit.scales"
# These are a part of the layer beside them.
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")
_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_NORMALISATIONS = ("BatchNormalization", "InstanceNormalization", "LayerNormalization")
# Their constants stay in floats, or take the scale of the data.
_WITH_SETTINGS = ("Clip", "Pad", "Resize")
_OUR_NAME = re.compile(r"(in|out)\d+|node\d+_\d+")
_FLOAT = onnx.TensorProto.FLOAT
# In uint16, the HTP refuses a normalisation's scale, and a MatMul's second operand loses 8 bits.
_SIGNED_16 = {"quant_type": QuantType.QInt16, "symmetric": True}
_TYPES = {False: QuantType.QUInt8, True: QuantType.QUInt16}


class _Samples:
    def __init__(self, folder: Path) -> None:
        self._files = iter(sorted(folder.glob("*.npz")))

    def get_next(self) -> dict[str, Any] | None:
        file = next(self._files, None)
        return file and dict(np.load(file))  # type: ignore[return-value]


class QnnJob:
    def build(
        self,
        folder: str,
        file: str,
        options: dict[str, str],
        wide_operands: bool,
        calibrates: bool,
        ranges: dict[str, list[float]],
        wide_ranges: dict[str, list[float]],
        kept: list[str],
        raw_outputs: bool,
    ) -> None:
        """`kept` tensors get 16 bits. Without `wide_operands`, a product's second one has 8."""
        model = f"{folder}/model.onnx"
        if calibrates:
            by_bits = {False: ranges, True: ranges | wide_ranges}
            model = _quantized(model, _Samples(Path(folder)), by_bits, {*kept}, wide_operands)
        found = _ranges_in(model) if ranges else {}
        scales = _end_in_integers(model, model := "raw.onnx") if raw_outputs else {}
        entries = {
            "ep.context_enable": "1",
            "ep.context_embed_mode": "1",
            "ep.context_file_path": "context.onnx",
            "session.record_ep_graph_assignment_info": "1",
        }
        tracing = {"enable_framework_op_trace": "1", "framework_op_trace_dir": "."}
        session = _session(model, options | tracing, entries)
        Path("report.json").write_text(json.dumps({"layers": _layers(session), "ranges": found}))
        # With nothing for the HTP it may write no file.
        context = onnx.load("context.onnx" if Path("context.onnx").exists() else model)
        # It writes its own newest version, which a board's older onnxruntime would refuse.
        context.ir_version = onnx.load(model, load_external_data=False).ir_version
        domains = {"", *(node.domain for node in context.graph.node)}
        for opset in [opset for opset in context.opset_import if opset.domain not in domains]:
            context.opset_import.remove(opset)
        context.metadata_props.add(key=_SCALES, value=json.dumps(scales))
        Path(file).write_bytes(context.SerializeToString())

    def open(self, file: str, chip: str) -> None:
        self._session = session = _session(file, {"soc_model": chip}, {})
        scales = json.loads(session.get_modelmeta().custom_metadata_map.get(_SCALES, "{}"))
        tensors = []
        for side in (session.get_inputs(), session.get_outputs()):
            own = [_described(tensor, index, scales) for index, tensor in enumerate(side)]
            tensors += sorted(own, key=lambda tensor: int(re.sub(r"\D", "", tensor["name"])))
        self._outputs = [tensor["name"] for tensor in tensors[len(session.get_inputs()) :]]
        Path("tensors.json").write_text(json.dumps(tensors))

    def simulate(self, inputs: str, outputs: str) -> None:
        np.savez(outputs, *self._session.run(self._outputs, dict(np.load(inputs))))


def _session(model: str, own: dict[str, str], entries: dict[str, str]) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = _WARNINGS
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    options.add_provider_for_devices(devices, {"backend_path": qnn.get_qnn_htp_path(), **own})
    # With a fallback, a failure of the provider would give a session on the CPU alone.
    return ort.InferenceSession(model, options, enable_fallback=False)


def _quantized(
    file: str,
    samples: _Samples,
    ranges: dict[bool, dict[str, list[float]]],
    kept: set[str],
    wide_operands: bool,
) -> str:
    """`ranges` are by whether the tensor is made in 16 bits."""
    model = _joined(file)
    graph = model.graph
    for own_ranges in ranges.values():
        _follow_new_names(graph, own_ranges, kept)
    wide = {node.name for node in graph.node if kept.intersection(node.output)}
    overrides = _types_of_tensors(graph, wide, wide_operands)
    overrides |= _types_of_constants(graph, wide, wide_operands)
    onnx.save(model, "joined.onnx")
    config = get_qnn_qdq_config(
        "joined.onnx",
        samples,
        weight_type=QuantType.QInt8,
        per_channel=True,
        init_overrides=overrides,
        add_qtype_converts=False,
    )
    for name, (entry, *_) in config.extra_options["TensorQuantOverrides"].items():
        for own in filter(None, (entry, entry.get("convert"))):
            ends = ranges[_TYPES[False] not in (entry["quant_type"], own["quant_type"])].get(name)
            if ends and "scale" not in own:  # the HTP demands one scale of a 16-bit Sigmoid or Tanh
                own["rmin"], own["rmax"] = (np.array(end, np.float32) for end in ends)
    # It would give scales to the constants of a Where on integers, and the model would not load.
    config.nodes_to_exclude += [
        node.name
        for node in graph.node
        if node.op_type == "Where" and node.output[0] not in overrides
    ]
    quantize("joined.onnx", "quantized.onnx", config)
    return "quantized.onnx"


def _joined(file: str) -> Any:
    """Each tensor that is left will be rounded, so a MatMul first takes its bias, as a Gemm."""
    # It joins a spelled-out Gelu, whose Erf would otherwise be quantized alone, for the CPU.
    if not qnn_preprocess_model(file, "joined.onnx"):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = "joined.onnx"
        ort.InferenceSession(
            file, options, ["CPUExecutionProvider"], disabled_optimizers=["ConstantSharing"]
        )
    return onnx.shape_inference.infer_shapes(onnx.load("joined.onnx"))


def _follow_new_names(graph: Any, ranges: dict[str, list[float]], kept: set[str]) -> None:
    """Joining makes tensors, such as those between a Gemm and the Reshapes around it."""
    readers = _readers(graph)
    for node in (node for node in reversed(graph.node) if node.input):
        before, after = node.input[0], node.output[0]
        # The quantizer leaves these out, and the layer before them makes their result.
        bounds = node.op_type in ("Clip", "Relu") and len(readers[before]) == 1
        is_new = not _OUR_NAME.fullmatch(before)
        if after in ranges and (bounds or (is_new and node.op_type == "Reshape")):
            ranges[before] = ranges[after]
        if (after in kept and (bounds or is_new)) or (before in kept and bounds):
            kept |= {before, after}


def _readers(graph: Any) -> dict[str, set[str]]:
    readers = defaultdict(set)
    for node in graph.node:
        for name in node.input:
            readers[name].add(node.name)
    return readers


def _types_of_tensors(
    graph: Any, wide: set[str], wide_operands: bool
) -> dict[str, list[dict[str, Any]]]:
    """Each has the bits of the node that makes it, and is converted for readers with others."""
    makers = {name: node.name for node in graph.node for name in node.output}
    readers, products, overrides = _readers(graph), defaultdict(set), {}
    for node in graph.node if wide_operands else ():
        if node.op_type == "MatMul" and node.name in wide and len({*node.input}) == 2:
            products[node.input[1]].add(node.name)
    for value in (*graph.input, *graph.value_info, *graph.output):
        name, is_input = value.name, value in graph.input
        if value.type.tensor_type.elem_type == _FLOAT and (is_input or name in makers):
            is_wide = bool(readers[name] & wide) if is_input else makers[name] in wide
            entry: dict[str, Any] = {"quant_type": _TYPES[is_wide]}
            others = {reader for reader in readers[name] if (reader in wide) != is_wide}
            if products[name] and others <= products[name]:
                entry["convert"] = {**_SIGNED_16, "recv_nodes": products[name]}
            elif others:
                entry["convert"] = {"quant_type": _TYPES[not is_wide], "recv_nodes": others}
            overrides[name] = [entry]
    return overrides


def _types_of_constants(
    graph: Any, wide: set[str], wide_operands: bool
) -> dict[str, list[dict[str, Any]]]:
    """Each use gets a copy if there are several, as they may need different types."""
    constants = {own.name: own for own in graph.initializer if own.data_type == _FLOAT}
    overrides, used = dict[str, list[dict[str, Any]]](), set[str]()
    for node in graph.node:
        for place, name in enumerate(node.input):
            if (constant := constants.get(name)) is None:
                continue
            if name in used:
                (copy := graph.initializer.add()).CopyFrom(constant)
                name = node.input[place] = copy.name = f"{name}_{len(graph.initializer)}"
            used.add(name)
            is_wide = node.name in wide and (wide_operands or node.op_type not in _NORMALISATIONS)
            if entry := _type_of_constant(node, place, len(constant.dims), is_wide):
                overrides[name] = [entry]
    return overrides


def _type_of_constant(node: Any, place: int, rank: int, is_wide: bool) -> dict[str, Any] | None:
    """None: the quantizer's own choice is right."""
    own = {"quant_type": _TYPES[is_wide], "symmetric": False}
    if node.op_type == "MatMul" and place == 1 and rank == 2:
        return {"quant_type": QuantType.QInt8, "symmetric": True, "axis": 1}
    if node.op_type in _NORMALISATIONS:  # by default its scale is int8, which the HTP refuses
        return None if place != 1 else {**_SIGNED_16} if is_wide else own
    return None if node.op_type in (*_WITH_WEIGHTS, *_WITH_SETTINGS) else own


def _ranges_in(file: str) -> dict[str, list[float] | None]:
    """By the names that the tensors had in floats."""
    graph = onnx.load(file).graph
    constants, ranges = {own.name: own for own in graph.initializer}, {}
    for node in (node for node in graph.node if node.op_type == "QuantizeLinear"):
        scale, zero = (onnx.numpy_helper.to_array(constants[name]) for name in node.input[1:])
        steps = np.iinfo(zero.dtype)
        ends = [(end - zero.item()) * scale.item() for end in (steps.min, steps.max)]
        name = node.input[0].removesuffix("_QuantizeLinear_Input")
        ranges[name] = ends if steps.bits == 8 else None
    return ranges


def _end_in_integers(source: str, target: str) -> dict[str, Any]:
    """Takes the last DequantizeLinear away from each output. Returns their scales."""
    model, scales = onnx.load(source), {}
    graph = model.graph
    weights = {weight.name: weight for weight in graph.initializer}
    for output in graph.output:
        last = next(node for node in graph.node if output.name in node.output)
        read = any(output.name in node.input for node in graph.node)
        if last.op_type == "DequantizeLinear" and not read and {*last.input[1:]} <= weights.keys():
            scale, zero = (onnx.numpy_helper.to_array(weights[name]) for name in last.input[1:])
            scales[output.name] = scale.item(), zero.item()
            output.type.tensor_type.elem_type = weights[last.input[2]].data_type
            graph.node.remove(last)
            for names in (side for node in graph.node for side in (node.input, node.output)):
                names[:] = [output.name if name == last.input[0] else name for name in names]
    del graph.value_info[:]
    onnx.save(model, target)
    return scales


def _layers(session: Any) -> list[dict[str, Any]]:
    reasons = {}
    for file in Path().glob("qnn_op_trace.json"):
        for entry in json.loads(file.read_bytes())["unsupported_nodes"]:
            reasons[entry["node_name"]] = " ".join(entry["reason"].split())[:300].rstrip(".")
    layers = [
        {
            "name": node.name,
            "operator": node.op_type,
            "on_cpu": subgraph.ep_name != qnn.EP_NAME,
            "reason": reasons.get(node.name),
        }
        for subgraph in session.get_provider_graph_assignment_info()
        for node in subgraph.get_nodes()
    ]
    own = [layer for layer in layers if layer["operator"] not in _CONVERSIONS]
    # A conversion on the CPU counts if no layer there explains it.
    explained = any(layer["on_cpu"] for layer in own)
    return own + [
        layer
        for layer in layers
        if layer["operator"] in _CONVERSIONS and layer["on_cpu"] and not explained
    ]


def _described(tensor: Any, index: int, scales: dict[str, Any]) -> dict[str, Any]:
    dtype = tensor.type.removeprefix("tensor(").rstrip(")")
    scale, zero_point = scales.get(tensor.name, (None, None))
    return {
        "name": tensor.name,
        "index": index,
        "dtype": {"float": "float32", "double": "float64"}.get(dtype, dtype),
        "shape": tensor.shape,
        "scale": scale,
        "zero_point": zero_point,
    }


JOB = QnnJob
