"""Whether `fix` keeps random graphs equal, and whether their bundles agree on a new sample.

    python benchmarks/random_graphs.py [--first 0] [--count 2000] [--build]

Without --build, the graphs take the shipped targets in turn. The judge is onnxruntime on the
original, with a sample that npufit has not seen.
"""

import argparse
import runpy
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import npufit

TESTS = Path(__file__).parent.parent / "tests"
graphs, grower = (runpy.run_path(TESTS / name) for name in ("graphs.py", "random_graphs.py"))
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--first", type=int, default=0)
parser.add_argument("--count", type=int, default=2000)
parser.add_argument("--build", action="store_true", help="for rk3588, with the compiler")
options = parser.parse_args()
TARGETS = [each.name for each in npufit.targets().targets]


def error(original, run):
    sample = graphs["normal_inputs"](original)
    wanted, got = graphs["run"](original, sample), run(sample)
    assert [(n, a.shape) for n, a in wanted.items()] == [(n, a.shape) for n, a in got.items()]
    return max(np.abs(got[n] - a).max() / (np.abs(a).max() or 1) for n, a in wanted.items())


def fixed(original, seed):
    target = TARGETS[seed % len(TARGETS)]
    result = npufit.fix(original, target, original.with_name("fixed.onnx"), compiler=False)
    if result.output is None:
        return "declined", f"{target} {result.findings[-1].message}"
    onnx.checker.check_model(result.output, full_check=True)
    if not (seen := error(original, lambda sample: graphs["run"](result.output, sample))) <= 1e-3:
        return "WRONG", f"{target} {seen:.2g}"
    return "rewritten and equal" if result.rewrites else "equal", ""


def built(original, _):
    result = npufit.build(original, "rk3588", original.with_name("bundle"))
    faults = [each for each in result.findings if each.verdict in ("wrong", "refused")]
    if not result.ok:
        return "no bundle", " | ".join(
            f"{each.code} {each.nodes} {each.message}" for each in faults
        )
    with npufit.load(result.bundle) as model:
        if not (seen := error(original, model.run)) <= 2e-2:
            return "WRONG", f"{seen:.2g}"
    if cures := [each.nodes for each in result.rewrites if each.code == "NF701"]:
        return "agrees after a hunt", str(cures)
    if result.parts:
        return "agrees in parts", " | ".join(each.message for each in result.findings)
    return "agrees", ""


warnings.simplefilter("ignore")  # that the simulator runs
counts = Counter()
for seed in range(options.first, options.first + options.count):
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(grower["random_graph"](seed), original := Path(scratch) / "model.onnx")
        try:
            word, detail = (built if options.build else fixed)(original, seed)
        except Exception as fault:
            word, detail = "CRASH", repr(fault)
    counts[word] += 1
    if detail:
        print(seed, word, detail[:600], flush=True)
print(dict(counts))
sys.exit(counts["WRONG"] + counts["CRASH"] > 0)
