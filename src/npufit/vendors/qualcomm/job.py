"""The calls to onnxruntime-qnn. This runs in its environment, and imports nothing of npufit."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import onnxruntime_qnn as qnn
from onnxruntime.quantization import CalibrationMethod, QuantType, quantize
from onnxruntime.quantization.execution_providers.qnn import (
    get_qnn_qdq_config,
    qnn_preprocess_model,
)

ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())

_METHODS = {"minmax": CalibrationMethod.MinMax, "percentile": CalibrationMethod.Percentile}
_WARNINGS, _SCALES = 2, "npufit.scales"
# These are a part of the layer beside them.
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")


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
        method: str | None,
        kept: list[str],
        raw_outputs: bool,
    ) -> None:
        """`kept` are the tensors that get 16 bits."""
        model = f"{folder}/model.onnx"
        if method:
            model = _quantized(model, _Samples(Path(folder)), method, kept)
        scales = _end_in_integers(model, model := "raw.onnx") if raw_outputs else {}
        entries = {
            "ep.context_enable": "1",
            "ep.context_embed_mode": "1",
            "ep.context_file_path": "context.onnx",
            "session.record_ep_graph_assignment_info": "1",
        }
        tracing = {"enable_framework_op_trace": "1", "framework_op_trace_dir": "."}
        session = _session(model, options | tracing, entries)
        Path("report.json").write_text(json.dumps({"layers": _layers(session)}))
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


def _quantized(model: str, samples: _Samples, method: str, kept: list[str]) -> str:
    # It joins a spelled-out Gelu, whose Erf would otherwise be quantized alone, for the CPU.
    if qnn_preprocess_model(model, "joined.onnx"):
        model = "joined.onnx"
    graph = onnx.load(model, load_external_data=False).graph
    floats = {
        value.name
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    }
    wide = {name for node in graph.node if {*node.output} & {*kept} for name in node.input}
    wide = (wide | {*kept}) & floats - {weight.name for weight in graph.initializer}
    made = {name for node in graph.node for name in node.output} & floats
    everywhere = made <= wide
    config = get_qnn_qdq_config(
        model,
        samples,
        _METHODS[method],
        activation_type=QuantType.QUInt16 if everywhere else QuantType.QUInt8,
        weight_type=QuantType.QInt8,
        per_channel=True,
        init_overrides={n: [{"quant_type": QuantType.QUInt16}] for n in wide if not everywhere},
    )
    quantize(model, "quantized.onnx", config)
    return "quantized.onnx"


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
