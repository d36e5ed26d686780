"""One int8 build by the vendor's own quantizer, and its simulator's answers as ANSWERS.npy.

python benchmarks/accuracy/vendor_alone.py FITTED.onnx TARGET STEM COUNT ANSWERS.npy [JSON]
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from run import samples_of

from npufit.backends.protocol import Request
from npufit.building.compiler.estimating import estimate_of
from npufit.graph.io import load_model
from npufit.job.target import choose_target
from npufit.options import TargetOptions

fitted, name, stem, count, answers, *options = sys.argv[1:]
model = load_model(Path(fitted)).model
target = choose_target(name, TargetOptions(precision="int8"))
options = target.backend.final_options(model, target.settings) | json.loads(*options or ["{}"])
settings = replace(target.settings, vendor_options=options)
samples, calibration = (
    samples_of(f"{stem}-test.npz", int(count)),
    samples_of(f"{stem}-calibration.npz"),
)
with tempfile.TemporaryDirectory() as folder:
    built = target.compile(Request(model, settings, samples, Path(folder), calibration))
if built.outputs:
    np.save(answers, np.concatenate([own[model.graph.outputs[0].name] for own in built.outputs]))
estimate = estimate_of(model, built, target)
findings = [finding.message for finding in built.findings]
print(
    json.dumps(
        {"estimated_ms": estimate and round(1e3 * estimate.seconds, 2), "findings": findings}
    )
)
