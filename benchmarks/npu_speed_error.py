"""Whether the forms for speed cost accuracy: each build with and without them, in the simulator.

    python benchmarks/npu_speed_error.py CHIP MODEL SAMPLES.npz [fp16] [int8] [by-effect]

It prints the signal-to-noise ratio of the first output. No repair runs. `int8` has the vendor's
ranges, and `by-effect` npufit's own. Both are judged on samples that they were not calibrated on.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from npufit.backends.protocol import Int8Plan
from npufit.building.search.builder import Builder
from npufit.building.search.plan import Plan
from npufit.building.search.quantizer import BY_EFFECT
from npufit.graph.session import running
from npufit.job.job import Job
from npufit.options import Options

KINDS = {"fp16": ("fp16", None), "int8": ("int8", None), "by-effect": ("int8", BY_EFFECT)}


def decibels(job, trial):
    name, samples = job.source.simplified.graph.outputs[0].name, job.reference.samples
    with running(job.source.simplified, [name]) as runner:
        wanted = np.stack([runner.run(sample)[name] for sample in samples])
    got = np.stack([outputs[name] for outputs in trial.judgement.compilation.outputs])
    return 10 * np.log10(np.square(wanted).sum() / np.square(got - wanted).sum())


def main(chip, model, samples, *kinds):
    for kind in kinds or KINDS:
        precision, method = KINDS[kind]
        options = Options.of({"precision": precision, "inputs": samples})
        job = Job(model, chip, options, bundles=True)
        job.run_original()
        assert precision == "fp16" or job.reference.holds_out, "give more samples"
        with job.budget.running(), tempfile.TemporaryDirectory() as scratch:
            builder, own = Builder(job, Path(scratch)), Int8Plan(method)
            plain, fast = (
                builder.build(Plan(fast_forms=forms, int8=own, builds_edges=False))
                for forms in (False, True)
            )
        codes = ", ".join(sorted({rewrite.code for rewrite in fast.fitted.fast_forms}))
        figures = f"{decibels(job, plain):.1f} dB plain, {decibels(job, fast):.1f} with {codes}"
        print(f"{Path(model).stem}, {kind}, {len(job.reference.samples)} samples: {figures}")


if __name__ == "__main__":
    main(*sys.argv[1:])
