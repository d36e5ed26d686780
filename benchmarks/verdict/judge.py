"""Counts what each verdict catches among the copies from make.py, and its false alarms.

python benchmarks/verdict/judge.py FOLDER [NAME ...] [--released CHECKOUT] [--mistakes]

CHECKOUT holds an earlier commit of npufit, whose verdict is counted too.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np

# A copy whose metric is this many points below the original's harms the task.
HARM = 3.0


def unstacked(path):
    with np.load(path) as archive:
        arrays = dict(archive)
    return [dict(zip(arrays, each, strict=True)) for each in zip(*arrays.values(), strict=True)]


def by_npufit(folder, cases):
    """With default settings: nothing tells it the task. Each copy gets its reasons to differ."""
    from npufit.profiles.load import load_profile

    try:
        from npufit.importing.source import open_source
        from npufit.reference.reference import make_reference

        ran = ["binary"]
    except ModuleNotFoundError:  # the names in commit 9d7565f
        from npufit.stages.given.evidence import gather_evidence as make_reference
        from npufit.stages.given.source import open_source

        ran = []

    source = open_source(folder / "model.onnx", load_profile("cpu"), None, None)
    reference = make_reference(source, unstacked(folder / "verification.npz"), None, "fp32")
    verdicts = {}
    for case in cases:
        results = unstacked(folder / "outputs" / f"{case['id']}.npz")
        made = reference.compare(results, "onnxruntime", case["precision"], "other", *ran)
        verdicts[case["id"]] = made.agrees, str(made.outputs)
    return verdicts


def by_release(folder, checkout):
    command = [sys.executable, __file__, str(folder.parent), folder.name, "--verdicts"]
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    return json.loads(subprocess.check_output(command, env=environment))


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
    parser.add_argument("--released", type=Path)
    parser.add_argument("--mistakes", action="store_true", help="also list npufit's")
    parser.add_argument("--verdicts", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    totals, refused = Counter(), Counter()
    for file in sorted(arguments.folder.glob("*/cases.json")):
        folder, content = file.parent, json.loads(file.read_text())
        if arguments.names and folder.name not in arguments.names:
            continue
        judges = {"npufit": by_npufit(folder, content["cases"])}
        if arguments.verdicts:
            print(json.dumps(judges["npufit"]))
            return
        if arguments.released:
            judges["released"] = by_release(folder, arguments.released)
        wanted = unstacked(folder / "outputs" / "original.npz")
        for case in content["cases"]:
            agrees = {name: each[case["id"]][0] for name, each in judges.items()}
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
                print(folder.name, content["original"], case, judges["npufit"][case["id"]][1])
    print("Copies that each verdict refuses:")
    for name, *key in sorted(refused):
        count, total = refused[(name, *key)], totals[tuple(key)]
        print(f"{name:14} {key[0]}  {key[1]:17} {count:4} of {total:4}  {count / total:6.1%}")


if __name__ == "__main__":
    main()
