"""Whether the results of `fix` and `build` for random graphs are right on edge inputs.

    python benchmarks/random_graphs.py [--build] [--first 0] [--count 2000]
    python benchmarks/random_graphs.py [--build] --first SEED --write FOLDER

The graphs have epsilons, masks and integer inputs, and some of those that are built have state.
Without --build, they take the shipped targets in turn.
The judge is tests/helpers/plain_judge.py.
"""

import argparse
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import npufit

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "models"))
from plain_judge import Judge, edge_samples, ordinary, runner
from risky_graphs import risky_graph

ONE_IN_WITH_STATE, STEPS, JUDGED_STEPS = 15, 3000, 10
# The worst first. Those in capitals fail the run.
OUTCOMES = ("CRASH", "WRONG", "REFUSES ORDINARY INPUT", "no result", "refuses an edge", "right")


def draw(seed):
    drawn = risky_graph(seed, with_state=options.build and seed % ONE_IN_WITH_STATE == 0)
    usual = ordinary(drawn.inputs, np.random.default_rng(seed))
    usual |= {name: np.zeros(drawn.inputs[name].shape, np.float32) for name in drawn.state}
    return drawn, {"ordinary": usual, **dict(edge_samples(drawn.inputs, usual))}


def answer(run, sample, refusal):
    try:
        return run(sample)
    except refusal as error:
        return error


def on_samples(judge, samples, run, refusal):
    for edge, sample in samples.items():
        got = answer(run, sample, refusal)
        if isinstance(wanted := answer(judge.original, sample, Exception), Exception):
            if not isinstance(got, Exception):
                yield "WRONG", f"{edge}: it answers, and the original raises an error"
        elif isinstance(got, Exception):
            if refusal is Exception:  # an ONNX file has no way to refuse
                yield "WRONG", f"{edge}: {got}"
            else:
                usual = edge == "ordinary"
                yield "REFUSES ORDINARY INPUT" if usual else "refuses an edge", f"{edge}: {got}"
        elif list(got) != list(wanted):
            yield "WRONG", f"{edge}: its outputs are {list(got)}"
        elif fault := judge.fault(sample, got):
            yield "WRONG", f"{edge}: {fault}"


def on_a_stream(judge, drawn, usual, stream):
    """The signal is steady, with noise on it, so that sums grow."""
    random, state = np.random.default_rng(0), {name: usual[name] for name in drawn.state}
    signals = [name for name, spec in drawn.inputs.items() if spec.role == "signal"]
    for step in range(1, STEPS + 1):
        sample = ordinary(drawn.inputs, random)
        sample |= {name: usual[name] + sample[name] / 2 for name in signals}
        if isinstance(got := answer(stream.run, sample, npufit.NpufitError), Exception):
            yield "refuses an edge", f"step {step}: {got}"
            return
        if step % (STEPS // JUDGED_STEPS) == 0 and (fault := judge.fault(sample | state, got)):
            yield "WRONG", f"step {step}: {fault}"
            return
        outputs = judge.original(sample | state)
        state = {name: outputs[output] for name, output in drawn.state.items()}


def why_not(result):
    faults = [finding for finding in result.findings if finding.verdict in ("wrong", "refused")]
    return " | ".join(f"{fault.code} {fault.nodes} {fault.message}" for fault in faults)


def fixed(seed, drawn, samples, path):
    target = TARGETS[seed % len(TARGETS)]
    result = npufit.fix(path, target, path.with_name("fixed.onnx"), compiler=False)
    if result.output is None:
        yield "no result", f"{target} {why_not(result)}"
        return
    onnx.checker.check_model(result.output, full_check=True)
    # A few bits under float32's, for sums in another order.
    judge = Judge(drawn.model, samples["ordinary"], bits=21, tolerance=1e-3)
    for outcome, detail in on_samples(judge, samples, runner(onnx.load(result.output)), Exception):
        yield outcome, f"{target} {detail}"


def built(_, drawn, samples, path):
    result = npufit.build(path, "rk3588", path.with_name("bundle"), state=drawn.state or None)
    if not result.ok:
        yield "no result", why_not(result)
        return
    judge = Judge(drawn.model, samples["ordinary"], bits=11, tolerance=2e-2)
    with npufit.load(result.bundle) as model:
        yield from on_samples(judge, samples, model.run, npufit.NpufitError)
        if drawn.state:
            yield from on_a_stream(judge, drawn, samples["ordinary"], model.stream())


def outcome_of(seed):
    drawn, samples = draw(seed)
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(drawn.model, path := Path(scratch) / "model.onnx")
        found = []
        try:
            found.extend((built if options.build else fixed)(seed, drawn, samples, path))
        except npufit.NpufitError as error:
            found.append(("no result", str(error)))
        except Exception as error:
            found.append(("CRASH", repr(error)))
    worst = min((outcome for outcome, _ in found), key=OUTCOMES.index, default="right")
    if found:
        details = " | ".join(detail[:250] for outcome, detail in found if outcome == worst)
        print(seed, worst, details[:700], flush=True)
    return worst


def write(seed, folder):
    drawn, samples = draw(seed)
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(drawn.model, folder / "model.onnx")
    for edge, sample in samples.items():
        np.savez(folder / f"{edge.replace(' ', '-')}.npz", **sample)
    target = "rk3588" if options.build else TARGETS[seed % len(TARGETS)]
    print("--target", target, *(f"--state {a}={b}" for a, b in drawn.state.items()))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--count", type=int, default=2000)
parser.add_argument("--build", action="store_true", help="for rk3588, with the compiler")
parser.add_argument("--write", type=Path, help="only write the first seed's model and samples")
options = parser.parse_args()
TARGETS = [target.name for target in npufit.targets().targets]
if options.write:
    write(options.first, options.write)
    sys.exit()
warnings.simplefilter("ignore")  # that the simulator runs
counts = Counter(map(outcome_of, range(options.first, options.first + options.count)))
print({outcome: counts[outcome] for outcome in OUTCOMES})
sys.exit(any(map(str.isupper, counts)))
