"""The original's answers: the user's own file, run with no graph optimisation."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from npufit.errors import NpufitError, summary
from npufit.graph.external import ExternalData
from npufit.graph.io import save_model
from npufit.graph.lineage import origins
from npufit.graph.queries import (
    attribute,
    given,
    is_foreign,
    made_by,
    name_of,
    operator_of,
    source_of,
)
from npufit.graph.section import live_nodes
from npufit.graph.zip_map import unzip_outputs
from npufit.runtime.onnxruntime_executor import VERSION, exact_bytes, open_session
from npufit.runtime.unsigned import OPERANDS
from npufit.tensors.compare import Answer, Decision
from npufit.tensors.dump import Recorded
from npufit.tensors.spec import Sample

_KEEP_ORDER = ("Cast", "Flatten", "Identity", "Not", "Reshape", "Squeeze", "Unsqueeze")
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_MAKE_SEQUENCES = ("ToSequence", "Construct", "Empty", "Erase", "Insert", "SequenceMap")
_EXTERNAL_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
# Threads that spin between nodes take the cores of a compiler, or of a sweep's other builds.
_NO_SPINNING = {"session.intra_op.allow_spinning": 0}


class Runner:
    """Runs an ONNX file as it stands, for the tensors asked."""

    def __init__(self, path: Path, tensors: Sequence[str]) -> None:
        self._tensors = list(dict.fromkeys(tensors))
        self.notice: str | None = None
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        unzipped = unzip_outputs(proto)
        declared = {output.name for output in proto.graph.output}
        proto.graph.output.extend(
            onnx.ValueInfoProto(name=name) for name in self._tensors if name not in declared
        )
        external = ExternalData(proto, path)
        external.follow_links(absolute=False)
        config = {_EXTERNAL_DATA_FOLDER: external.folder, **_NO_SPINNING}
        self._run: Callable[..., Any]
        integers = any(node.op_type in OPERANDS for node in proto.graph.node)
        if declared.issuperset(self._tensors) and not (unzipped or external.files or integers):
            with suppress(Exception):  # the other way says why
                # From the file itself, which spares copies of its weights.
                self._run = open_session(path, optimise=False, config=config).run
                return
        try:
            self._run = open_session(exact_bytes(proto), optimise=False, config=config).run
        except Exception as error:  # its errors share no base class
            self._refusal = f"onnxruntime {VERSION} cannot load it: {summary(error)}"
            self._run = self._by_specification(proto, external.folder)

    def _by_specification(self, proto: onnx.ModelProto, folder: Path) -> Callable[..., Any]:
        """ONNX's own evaluator is slow, but knows opsets and types that onnxruntime lacks."""
        from onnx.reference import ReferenceEvaluator

        try:
            onnx.load_external_data_for_model(proto, str(folder))
            evaluator = ReferenceEvaluator(proto)
        except Exception as error:
            raise NpufitError(self._refusal) from error
        self.notice = (
            f"the reference is ONNX's own evaluator, as onnxruntime {VERSION} cannot load the file"
        )
        return evaluator.run

    def run(self, sample: Sample) -> Sample:
        try:
            with np.errstate(all="ignore"):
                arrays = self._run(self._tensors, sample)
        except Exception as error:
            raise NpufitError(self._refusal if self.notice else summary(error)) from error
        return {name: np.asarray(array) for name, array in zip(self._tensors, arrays, strict=True)}


@contextmanager
def running(model: ir.Model, tensors: Sequence[str]) -> Iterator[Runner]:
    with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
        yield Runner(save_model(model, Path(scratch) / "model.onnx")[-1], tensors)


def record_all(path: Path, graph: ir.Graph, sample: Sample) -> list[Recorded]:
    """Each tensor that the file computes from its inputs. `graph` is its own, as loaded."""
    # A quantized tensor is also there as floats, and a sequence is no array.
    nodes = [
        node
        for node in live_nodes(graph)
        if node.op_type != "QuantizeLinear" and not node.op_type.endswith(_MAKE_SEQUENCES)
    ]
    names = [name_of(value) for node in nodes for value in given(node.outputs)]
    arrays = Runner(path, [*names, *map(name_of, graph.outputs)]).run(sample)
    return [Recorded.named(*item) for item in arrays.items() if item[1].dtype.kind in "biuf"]


class OriginalFile:
    """`graph` is the file's own graph as loaded, ended at the outputs that are wanted."""

    def __init__(self, path: Path, graph: ir.Graph) -> None:
        self._outputs = [name_of(value) for value in graph.outputs]
        self._deciders = {
            name_of(value): node for value in graph.outputs if (node := _decider(value))
        }
        taps = [name_of(tap) for node in self._deciders.values() for tap in _scores(node)]
        try:
            self._runner = Runner(path, [*self._outputs, *taps])
        except NpufitError as error:
            raise NpufitError(
                f"{path} does not run, so there is nothing to compare with. {_fix(graph, error)}"
            ) from error
        self.notice = self._runner.notice

    def answer(self, sample: Sample) -> Answer:
        tensors = self._runner.run(sample)
        decisions = {}
        for name, node in self._deciders.items():
            scores = [tensors[name_of(value)] for value in _scores(node)]
            if scores[0].dtype.kind != "f" or tensors[name].dtype.kind == "f":
                continue
            if node.op_type in _COMPARISONS:
                decisions[name] = Decision(np.stack(np.broadcast_arrays(*scores)), None)
            else:
                default_axis = -1 if node.op_type == "TopK" else 0
                decisions[name] = Decision(scores[0], attribute(node, "axis", default_axis))
        return Answer({name: tensors[name] for name in self._outputs}, decisions)


def _fix(graph: ir.Graph, error: NpufitError) -> str:
    for node in graph.all_nodes():
        if is_foreign(node) and node.op_type in str(error):
            return (
                f"Node {origins(node)[0]!r} is a {operator_of(node)}, which ONNX does not have. "
                "Export the model without it, or define it with "
                f"npufit.register_expansion({operator_of(node)!r}, f)."
            )
    return f"{error} Export it with standard operators, so that onnxruntime runs it."


def _decider(value: ir.Value) -> ir.Node | None:
    """The node that turned floats into this output's integers, if there is one."""
    value = source_of(value, *_KEEP_ORDER)
    if value.index() == 1:
        return made_by(value, "TopK")
    return made_by(value, "ArgMax", "ArgMin", *_COMPARISONS)


def _scores(node: ir.Node) -> list[ir.Value]:
    return given(node.inputs)[: 2 if node.op_type in _COMPARISONS else 1]
