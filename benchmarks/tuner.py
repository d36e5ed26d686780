"""Whether noise misleads `--tune`: many tunings, every second one beside bursts of other work.

    python benchmarks/tuner.py minilm.onnx [--tunings 20] [--tune 12]

Everything is held to one core, so that the bursts take the very core that is being timed. Each
winner is then timed, with no bursts, in turns against each engine on the original. It needs Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from engines import in_onnxruntime, in_openvino
from timing import in_turns

import npufit
from npufit.analysis.random_samples import seeded_samples
from npufit.graph.io import load_model

LEAST, SECONDS_TO_TIME = 0.97, 10
# Some bursts are shorter than one candidate's turn, and some outlast a round.
BURSTS = """import random, sys, time
random.seed(sys.argv[1])
while True:
    end = time.monotonic() + 0.03 * 60 ** random.random()
    while time.monotonic() < end:
        pass
    time.sleep(0.03 * 60 ** random.random())
"""


@contextmanager
def bursts(seed):
    with subprocess.Popen([sys.executable, "-c", BURSTS, str(seed)]) as process:
        try:
            yield
        finally:
            process.kill()


def speed_of(folder, feeds, rivals):
    with npufit.load(folder) as bundle:
        times = in_turns({"npufit": lambda: bundle.run(feeds), **rivals}, SECONDS_TO_TIME)
    ours = times.pop("npufit")
    return min(times.values()) / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tunings", type=int, default=20)
    parser.add_argument("--tune", type=float, default=12)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    path, speeds = arguments.model, []
    (feeds,) = seeded_samples(load_model(path).model.graph, 1)
    engines = {"onnxruntime": in_onnxruntime(path), "openvino": in_openvino(path)}
    rivals = {name: partial(run, feeds) for name, run in engines.items()}
    for number in range(arguments.tunings):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["NPUFIT_CACHE"] = f"{scratch}/cache"
            with bursts(number) if number % 2 else nullcontext():
                result = npufit.build(path, "cpu", f"{scratch}/b", tune=arguments.tune, threads=1)
            speeds.append(speed_of(result.bundle, feeds, rivals))
        (winner,) = [c for c in result.tuning.candidates if c.outcome == "chosen"]
        noise = "bursts" if number % 2 else "quiet"
        print(
            f"{noise:6}  {speeds[-1]:.3f} of the best: {winner.engine}, {winner.form}", flush=True
        )
    under = sum(speed < LEAST for speed in speeds)
    print(f"least {min(speeds):.3f}, most {max(speeds):.3f}; {under} under {LEAST}")
    sys.exit(bool(under))


if __name__ == "__main__":
    main()
