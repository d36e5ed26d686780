"""Whether `fix` keeps the expected outputs of ONNX's own node cases, with their weights frozen.

    python benchmarks/conformance.py [--target rk3588] [--opset N] [--verbose]

A case counts if its shapes are static and onnxruntime gives its expected outputs. All inputs but
the first become constants, so that rules which need weights can fire.
"""

import argparse
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import npufit
from npufit.runtime.onnxruntime_executor import open_session

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--target", default="rk3588")
parser.add_argument("--opset", type=int)
parser.add_argument("--verbose", action="store_true")
options = parser.parse_args()


def is_static(value):
    tensor = value.type.tensor_type
    return tensor.HasField("shape") and all(size.HasField("dim_value") for size in tensor.shape.dim)


def as_array(data):
    is_proto = isinstance(data, onnx.TensorProto)
    return onnx.numpy_helper.to_array(data) if is_proto else np.asarray(data)


def freeze(model, inputs):
    """Returns the sample for the input that is left."""
    named = [
        (value.name, as_array(data)) for value, data in zip(model.graph.input, inputs, strict=True)
    ]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in named[1:])
    del model.graph.input[1:]
    model.ir_version = max(model.ir_version, 4)
    return dict(named[:1])


def gives_expected(path, sample, case):
    try:
        outputs = open_session(path, optimise=False, threads=1).run(None, sample)
    except Exception:  # its errors share no base class
        return False
    for got, wanted in zip(outputs, map(as_array, case.data_sets[0][1]), strict=True):
        if got.shape != wanted.shape:
            return False
        floats = wanted.dtype.kind == "f"
        if not (
            np.allclose(got, wanted, case.rtol, case.atol, equal_nan=True)
            if floats
            else np.array_equal(got, wanted)
        ):
            return False
    return True


def outcome(case, folder):
    """A word for it, and the reason."""
    if not all(map(is_static, [*case.model.graph.input, *case.model.graph.output])):
        return "left out", "shapes"
    source, fixed = folder / "case.onnx", folder / "fixed.onnx"
    sample = freeze(case.model, case.data_sets[0][0])
    onnx.save(case.model, source)
    if not gives_expected(source, sample, case):
        return "left out", "onnxruntime"
    try:
        result = npufit.fix(
            source,
            options.target,
            fixed,
            compiler=False,
            inputs=sample or None,
            opset=options.opset,
        )
    except npufit.NpufitError as error:
        return "declined", str(error)
    reasons = " ".join(finding.message for finding in result.findings)
    if any(finding.code == "NF002" and finding.nodes for finding in result.findings):
        return "declined by name", reasons
    if result.output is None:
        return "declined", reasons
    try:
        onnx.checker.check_model(fixed, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return "invalid", str(error)
    if not gives_expected(fixed, sample, case):
        return "changed", " ".join(rewrite.code for rewrite in result.rewrites)
    return "rewritten and equal" if result.rewrites else "equal", ""


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # the cases overflow on purpose as they are made
    cases = load_model_tests(kind="node")
counts, floats = Counter(), Counter()
for case in cases:
    in_floats = all(
        value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        for value in case.model.graph.input[:1]
    )
    with tempfile.TemporaryDirectory() as scratch:
        word, reason = outcome(case, Path(scratch))
    counts[word] += 1
    floats[word] += in_floats
    if options.verbose and word != "left out" and not word.endswith("equal"):
        print(word, case.name, reason[:150], flush=True)
print(f"onnx {onnx.__version__}, {len(cases)} cases:", dict(counts))
print("of them with float32 data:", dict(floats))
