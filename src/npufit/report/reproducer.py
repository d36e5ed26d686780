"""A script for a vendor's bug tracker, which needs their tools and nothing of npufit."""

from npufit.results import Finding

_SCRIPT = """# Run this with the Python of {toolchain}.
# It exits 1 if the build fails or its answers are wrong. A layer on the CPU, or an error that the
# compiler only logs, shows in the log.
import os
import shutil
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import numpy as np
import onnxruntime

seen = {seen!r}
here, quantized = Path(__file__).resolve().parent, {quantized!r}

{build_and_run}

with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    shutil.copy(here / {model!r}, "model.onnx")
    feeds = dict(np.load(here / {inputs!r}))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    wanted = onnxruntime.InferenceSession("model.onnx", options).run(None, feeds)
    got = build_and_run("model.onnx", feeds)
    os.chdir(here)

print("reported:", seen)
errors = []
for ours, theirs in zip(wanted, got):
    ours, theirs = (np.ravel(array).astype(float) for array in (ours, theirs))
    errors.append(np.abs(theirs - ours).max() / (np.abs(ours).max() or 1))
    errors[-1] = max(errors[-1], np.linalg.norm(theirs - ours) / (np.linalg.norm(ours) or 1))
    print(f"error {{errors[-1]:.3g}} against onnxruntime, where {tolerance:g} is allowed")
sys.exit(0 if all(error <= {tolerance!r} for error in errors) else 1)
"""


def reproducer(
    build_and_run: str,
    finding: Finding,
    toolchain: str,
    files: tuple[str, str],
    tolerance: float,
    *,
    quantized: bool,
) -> str:
    """`files` are the names of the model and its inputs, which lie beside the script."""
    return _SCRIPT.format(
        toolchain=toolchain,
        seen=finding.message,
        quantized=quantized,
        build_and_run=build_and_run,
        model=files[0],
        inputs=files[1],
        tolerance=tolerance,
    )
