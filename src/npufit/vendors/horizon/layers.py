"""The layers of a bundle's quantized model. It is fused already, so reading them changes none."""

import json
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import onnx_ir as ir

from npufit.backends.sdk import Environment
from npufit.graph.queries import given, name_of
from npufit.runtime.manifest import Manifest, Part
from npufit.tensors.dump import Recorded
from npufit.tensors.spec import Array
from npufit.vendors.horizon.dumps import plain_name
from npufit.vendors.horizon.simulator import QUANTIZED_MODEL, TENSOR_NAMES, HorizonSimulator


def dump_layers(
    environment: Environment, folder: Path, manifest: Manifest, part: Part, inputs: Sequence[Array]
) -> list[Recorded]:
    """Integers, most of them NHWC."""
    model = ir.load(manifest.checked_file(folder, part.beside(QUANTIZED_MODEL)))
    made = [value for node in model.graph for value in given(node.outputs)]
    model.graph.outputs.extend(
        value for value in made if value.type and not value.is_graph_output()
    )
    names = {}
    if part.beside(TENSOR_NAMES) in manifest.files:  # without it, `diff` goes by the values
        names = json.loads(manifest.checked_file(folder, part.beside(TENSOR_NAMES)).read_bytes())
    with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
        ir.save(model, file := Path(scratch) / "layers.onnx")
        with closing(HorizonSimulator(environment, file, manifest, part)) as simulator:
            arrays = dict(zip(model.graph.outputs, simulator.run(inputs), strict=True))
    tensors = {name_of(value): arrays[value] for value in made if value in arrays}
    return [Recorded.named(names.get(plain_name(n), n), array) for n, array in tensors.items()]
