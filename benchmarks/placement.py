"""How many random cases the real compiler takes cleanly, as they are and after each tool.

    python benchmarks/placement.py [--target rk3588] [--cases 200] [--seed 0] [--tools A,B]

Clean: it builds with no CPU layer and no error line, and in the simulator 97% of each output's
values are within 2% of the original's largest (10% in int8). It also counts how often `check`,
without the compiler, predicts whether a case is clean. The peers are the extra `benchmarks`.
"""

import argparse
import shutil
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from random_cases import random_case

import npufit
from npufit.backends.protocol import Request
from npufit.graph.io import load_model, save_model
from npufit.graph.session import Runner
from npufit.job.target import choose_target
from npufit.options import TargetOptions

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--target", default="rk3588")
parser.add_argument("--precision")
parser.add_argument("--cases", type=int, default=200)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--tools", type=lambda text: text.split(","))
parser.add_argument("--verbose", action="store_true")
options = parser.parse_args()
target = choose_target(options.target, TargetOptions(precision=options.precision))
target.require_compiler()


def with_onnxsim(source, result, sample):
    import onnxsim

    onnx.save(onnxsim.simplify(onnx.load(source))[0], result)


def with_onnxslim(source, result, sample):
    import onnxslim

    onnx.save(onnxslim.slim(onnx.load(source)), result)


def with_npufit(**own):
    return lambda source, result, sample: npufit.fix(
        source, options.target, result, precision=options.precision, inputs=sample, **own
    )


TOOLS = {
    "alone": lambda source, result, sample: shutil.copy(source, result),
    "onnxsim": with_onnxsim,
    "onnxslim": with_onnxslim,
    "fix": with_npufit(),
    "approximate": with_npufit(approximate=True),
}


def verdict(source, result, sample):
    model, folder = load_model(result).model, Path(tempfile.mkdtemp(dir=source.parent))
    built = target.backend.compile(Request(model, target.settings, [sample], folder, [sample], 30))
    if built.part is None:
        return "refused"
    share = 0.1 if target.settings.precision == "int8" else 0.02
    for name, array in Runner(source, list(built.outputs[0])).run(sample).items():
        wanted = array.astype(np.float64)
        if np.mean(np.abs(built.outputs[0][name] - wanted) <= share * np.abs(wanted).max()) < 0.97:
            return "wrong"
    verdicts = {finding.verdict for finding in built.findings}
    return "error" if "refused" in verdicts else "cpu" if verdicts else "clean"


def measure(index):
    name, model, sample = random_case([options.seed, index])
    with tempfile.TemporaryDirectory() as scratch:
        source, verdicts = Path(scratch) / "case.onnx", {}
        save_model(model, source)
        for tool in dict.fromkeys(["alone", *(options.tools or TOOLS)]):
            TOOLS[tool](source, source.with_stem(tool), sample)
            verdicts[tool] = verdict(source, source.with_stem(tool), sample)
        predicted = npufit.check(source, options.target, precision=options.precision)
    right = predicted.ok == (verdicts["alone"] == "clean")
    if options.verbose and not (right and list(verdicts.values())[-1] in ("clean", "cpu")):
        print(index, name, verdicts, [finding.message for finding in predicted.findings][:1])
    return verdicts, right


with ThreadPoolExecutor(2) as pool:
    results = list(pool.map(measure, range(options.cases)))
print(f"{options.target} {target.settings.precision}, {options.cases} cases, seed {options.seed}")
for tool in results[0][0]:
    counts = Counter(verdicts[tool] for verdicts, _ in results)
    print(f"{tool:12}", ", ".join(f"{count} {name}" for name, count in counts.most_common()))
print(f"check predicted {sum(right for _, right in results)} of {options.cases}")
