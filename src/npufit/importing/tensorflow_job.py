"""The calls to TensorFlow and tf2onnx. They are noisy and heavy, so they run in a worker, which
imports nothing of npufit."""

import json
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

_OPSET = 18
_VARIABLES = ("VarHandleOp", "Variable", "VariableV2")
_TWO_RESULTS = ("MaxPoolWithArgmax", "TopKV2", "Unique", "UniqueV2")
_NO_OUTPUTS = ("Assert", "Const", "NoOp", "Placeholder")


class Mistake(Exception):
    """Its message has the cause and the fix."""


class TensorflowJob:
    def __init__(self) -> None:
        self._facts: dict[str, Any] = {"pins": {}, "groups": {}, "names": {}}
        self._run: Callable[[dict[str, Any]], Any]

    def convert(
        self, file: str, kind: str, shapes: dict[str, Any], outputs: list[str], paths: list[str]
    ) -> None:
        """Writes model.onnx, and facts.json with each node's device and colocation group."""
        sys.path += paths
        os.environ.update(
            CUDA_VISIBLE_DEVICES="-1", KERAS_BACKEND="tensorflow", TF_ENABLE_ONEDNN_OPTS="0"
        )
        import tensorflow as tf
        import tf2onnx

        self._tf = tf
        settings = {"opset": _OPSET, "output_path": "model.onnx"}
        settings["custom_ops"] = {"ExtractImagePatches": "tensorflow"}
        if kind == "tflite":
            plain_tflite = runpy.run_path(str(Path(__file__).with_name("plain_tflite.py")))
            tf2onnx.convert.from_tflite(plain_tflite["plain_file"](file), **settings)
            self._open_tflite(file)
        else:
            graph, inputs, ends = getattr(self, f"_open_{kind}")(file, shapes, outputs)
            names = {tensor: name for name, tensor in (inputs | ends).items()}
            tf2onnx.convert.from_graph_def(
                graph,
                input_names=[*inputs.values()],
                output_names=[*ends.values()],
                tensors_to_rename=names,
                **settings,
            )
        Path("facts.json").write_text(json.dumps(self._facts))

    def _free(self, graph: Any) -> Any:
        """Notes the pins and groups and takes them off, as this machine may lack the device."""
        for node in graph.node:
            if node.device:
                self._facts["pins"][node.name] = node.device
            for group in node.attr["_class"].list.s if "_class" in node.attr else ():
                leader = group.decode().removeprefix("loc:@")
                self._facts["groups"].setdefault(leader, []).append(node.name)
            node.device = ""
            node.attr.pop("_class", None)
        return graph

    def _open_frozen(self, file: str, shapes: dict[str, Any], outputs: list[str]) -> Any:
        tf = self._tf
        graph = self._free(tf.compat.v1.GraphDef.FromString(Path(file).read_bytes()))
        used = {name.lstrip("^").partition(":")[0] for node in graph.node for name in node.input}
        ends = [n.name for n in graph.node if n.name not in used and n.op not in _NO_OUTPUTS]
        known = {node.name for node in graph.node}
        if any(node.op in _VARIABLES for node in graph.node):
            raise Mistake("it still has variables. Freeze it with convert_variables_to_constants")
        ends += [f"{n.name}:1" for n in graph.node if n.name in ends and n.op in _TWO_RESULTS]
        for name in outputs:
            if name.partition(":")[0] not in known:
                raise Mistake(f"it has no node {name!r}. Give --outputs such as {ends[0]}")
        tensors = {
            name.removesuffix(":0"): name + ":0" * (":" not in name) for name in outputs or ends
        }
        graph = tf.compat.v1.graph_util.extract_sub_graph(
            graph, [n.partition(":")[0] for n in tensors]
        )
        inputs = {node.name: f"{node.name}:0" for node in graph.node if node.op == "Placeholder"}
        for node in graph.node:
            if node.name in inputs and node.name in shapes:
                declared = tf.TensorShape(
                    node.attr["shape"].shape if "shape" in node.attr else None
                )
                if declared.is_compatible_with(shapes[node.name]):
                    node.attr["shape"].shape.CopyFrom(tf.TensorShape(shapes[node.name]).as_proto())
            if node.name in inputs and node.attr["shape"].shape.unknown_rank:
                raise Mistake(f"{node.name!r} has no shape. Give --shape {node.name}=1,224,224,3")
        with tf.Graph().as_default() as imported:
            tf.import_graph_def(graph, name="")
        session = tf.compat.v1.Session(graph=imported)
        self._run = lambda feeds: session.run(tensors, {inputs[n]: a for n, a in feeds.items()})
        return graph, inputs, tensors

    def _open_saved(self, file: str, shapes: dict[str, Any], outputs: list[str]) -> Any:
        self._kept = self._tf.saved_model.load(file)
        signatures = self._kept.signatures
        if not signatures:
            raise Mistake("it has no signature. Save it with model.export(folder)")
        signature = signatures.get("serving_default") or next(iter(signatures.values()))
        specs = signature.structured_input_signature[1]
        return self._freeze(lambda **feeds: signature(**feeds), specs, shapes, outputs)

    def _open_keras(self, file: str, shapes: dict[str, Any], outputs: list[str]) -> Any:
        import keras

        if file.endswith(".weights.h5"):
            raise Mistake("it holds weights alone. Save the whole model with model.save")
        try:
            model = self._kept = keras.saving.load_model(file, compile=False, safe_mode=True)
        except Exception as error:
            reason = str(error).partition(". ")[0][:200]
            fix = "If the file is whole, save the model with model.export, and give that folder"
            raise Mistake(f"Keras says: {reason}. {fix}") from error
        specs = {t.name: self._tf.TensorSpec(t.shape, t.dtype) for t in model.inputs}
        layers = getattr(model, "output_names", None) or [model.layers[-1].name]
        structure = getattr(model, "_inputs_struct", model.inputs[0])

        def call(**feeds: Any) -> dict[str, Any]:
            given = keras.tree.map_structure(lambda tensor: feeds[tensor.name], structure)
            made = model(given, training=False)
            if isinstance(made, dict):
                return made
            return dict(zip(layers, keras.tree.flatten(made), strict=True))

        return self._freeze(call, specs, shapes, outputs)

    def _freeze(
        self, call: Any, specs: dict[str, Any], shapes: dict[str, Any], outputs: list[str]
    ) -> Any:
        from tensorflow.python.framework.convert_to_constants import (
            convert_variables_to_constants_v2,
        )

        tf, names = self._tf, list[str]()
        pinned = [
            tf.TensorSpec(
                shapes[name]
                if spec.shape.is_compatible_with(shapes.get(name)) and name in shapes
                else spec.shape,
                spec.dtype,
            )
            for name, spec in specs.items()
        ]

        def flat(*tensors: Any) -> list[Any]:
            made = call(**dict(zip(specs, tensors, strict=True)))
            names[:] = made
            return list(made.values())

        traced = tf.function(flat, autograph=False).get_concrete_function(*pinned)
        frozen = convert_variables_to_constants_v2(
            traced, lower_control_flow=False, aggressive_inlining=True
        )
        self._run = lambda feeds: dict(
            zip(names, traced(*(tf.constant(feeds[n]) for n in specs)), strict=True)
        )
        inputs = {name: tensor.name for name, tensor in zip(specs, frozen.inputs, strict=False)}
        ends = {name: tensor.name for name, tensor in zip(names, frozen.outputs, strict=True)}
        return self._free(frozen.graph.as_graph_def(add_shapes=True)), inputs, ends

    def _open_tflite(self, file: str) -> None:
        interpreter = self._tf.lite.Interpreter(model_path=file)

        for signature in map(
            interpreter.get_signature_runner, [*interpreter.get_signature_list()][:1]
        ):
            details = signature.get_input_details() | signature.get_output_details()
            self._facts["names"] = {detail["name"]: name for name, detail in details.items()}
        signature = None  # it would keep the interpreter from running

        def name_of(details: dict[str, Any]) -> str:
            return str(
                self._facts["names"].get(details["name"], details["name"].removesuffix(":0"))
            )

        def run(feeds: dict[str, Any]) -> dict[str, Any]:
            places = {name_of(d): d["index"] for d in interpreter.get_input_details()}
            for name, array in feeds.items():
                interpreter.resize_tensor_input(places[name], array.shape)
            interpreter.allocate_tensors()
            for name, array in feeds.items():
                interpreter.set_tensor(places[name], array)
            interpreter.invoke()
            ends = interpreter.get_output_details()
            return {name_of(end): interpreter.get_tensor(end["index"]) for end in ends}

        self._run = run

    def simulate(self, inputs: str, outputs: str, names: list[str]) -> None:
        with np.load(inputs) as archive:
            made = self._run(dict(zip(names, archive.values(), strict=True)))
        Path("out.json").write_text(json.dumps([*made]))
        np.savez(outputs, *made.values())


JOB = TensorflowJob
