"""Counts what each verdict catches among the copies from make.py, and its false alarms.

python benchmarks/verdict/judge.py FOLDER [NAME ...] [--mistakes]
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import numpy as np

from npufit.job.job import Job
from npufit.options import Options

# A copy whose metric is this many points below the original's harms the task.
HARM = 3.0


def unstacked(path):
    with np.load(path) as archive:
        arrays = dict(archive)
    return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]


def by_npufit(folder, cases):
    """With default settings: nothing tells it the task. Each copy gets its reasons to differ."""
    options = Options().updated(compiler=False, inputs=unstacked(folder / "verification.npz"))
    job = Job(folder / "model.onnx", "cpu", options)
    job.run_original()
    verdicts = {}
    for case in cases:
        results = unstacked(folder / "outputs" / f"{case['id']}.npz")
        made = job.reference.compare(results, "onnxruntime", case["precision"], "other", "binary")
        verdicts[case["id"]] = made.agrees, str(made.outputs)
    return verdicts


def by_cosine(wanted, got):
    def cosine(a, b):
        a, b = a.astype(np.float64).ravel(), b.astype(np.float64).ravel()
        return 1.0 if np.array_equal(a, b) else a @ b / (np.linalg.norm(a) * np.linalg.norm(b))

    with np.errstate(all="ignore"):
        return all(
            cosine(a[name], b[name]) > 0.99 for a, b in zip(wanted, got, strict=True) for name in a
        )


def by_polygraphy(wanted, got):
    from polygraphy.comparator import CompareFunc, IterationResult
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    compare = CompareFunc.simple(fail_fast=True)
    return all(
        all(
            compare(
                IterationResult(b, runner_name="copy"), IterationResult(a, runner_name="original")
            ).values()
        )
        for a, b in zip(wanted, got, strict=True)
    )


def group_of(case, original):
    harms = case["metric"] <= original - HARM
    if case["kind"] == "rounded":
        return "rounded, harmful" if harms else "rounded"
    return "harmful mutants" if harms else "other mutants"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--mistakes", action="store_true", help="also list npufit's")
    arguments = parser.parse_args()
    totals, refused = Counter(), Counter()
    for file in sorted(arguments.folder.glob("*/cases.json")):
        folder, content = file.parent, json.loads(file.read_text())
        if arguments.names and folder.name not in arguments.names:
            continue
        verdicts = by_npufit(folder, content["cases"])
        wanted = unstacked(folder / "outputs" / "original.npz")
        for case in content["cases"]:
            agrees = {"npufit": verdicts[case["id"]][0]}
            got = unstacked(folder / "outputs" / f"{case['id']}.npz")
            agrees["cosine > 0.99"] = by_cosine(wanted, got)
            agrees["Polygraphy"] = by_polygraphy(wanted, got)
            key = case["precision"], group_of(case, content["original"])
            totals[key] += 1
            for name, verdict in agrees.items():
                refused[(name, *key)] += not verdict
            if (
                arguments.mistakes
                and key[1] != "other mutants"
                and agrees["npufit"] != (key[1] == "rounded")
            ):
                print(folder.name, content["original"], case, verdicts[case["id"]][1])
    print("Copies that each verdict refuses:")
    for name, *key in sorted(refused):
        count, total = refused[(name, *key)], totals[tuple(key)]
        print(f"{name:14} {key[0]}  {key[1]:17} {count:4} of {total:4}  {count / total:6.1%}")


if __name__ == "__main__":
    main()
