"""Builds each model of a folder from make.py, and counts what stays on the CPU.

With PYTHONPATH at another checkout's src, it measures that one.
"""

import argparse
import json
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import onnx

import npufit


def alone(path, options, scratch, simplified):
    """The vendor's compiler on the file as it is, at the newest opset that it takes."""
    if simplified:
        import onnxsim

        onnx.save(onnxsim.simplify(onnx.load(path))[0], path := scratch / path.name)
    result = npufit.check(path, compiler=True, **options)
    return {
        "bundle": result.layers is not None and all(each.agrees for each in result.comparisons),
        "cpu": result.layers.cpu if result.layers else 0,
    }


def built(path, options, scratch):
    foreseen = npufit.fix(path, output=scratch / "fixed.onnx", compiler=False, **options).findings
    result = npufit.build(path, output=scratch / "bundle", **options)
    parts = [each for each in result.parts if each.device == "cpu"]
    estimate = getattr(result, "estimate", None)
    return {
        "bundle": result.bundle is not None,
        "cpu": (result.layers.cpu if result.layers else 0) + sum(len(e.nodes) for e in parts),
        "parts": len(result.parts),
        "foreseen_clean": not any(each.verdict in ("cpu", "refused", "wrong") for each in foreseen),
        "foreseen_refused": any(each.verdict == "refused" for each in foreseen),
        "estimate": estimate and estimate.seconds,
        "slower": sum(
            e.cost_after.seconds > e.cost_before.seconds
            for e in result.rewrites
            if e.cost_after and e.cures == "cpu"
        ),
        "causes": Counter(f"{e.code} {e.operator}" for e in result.findings if e.verdict != "risk"),
    }


def summary(rows):
    made = [each for each in rows if each["bundle"]]
    clean = [each for each in made if not each["cpu"]]
    right = sum(each.get("foreseen_clean") == (each in clean) for each in rows)
    return (
        f"{len(rows)} models: {len(made)} get a bundle, {len(clean)} have nothing on the CPU, "
        f"{sum(each['cpu'] for each in made)} CPU layers; the profile foresees {right}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--target", default="rk3588")
    parser.add_argument("--precision")
    parser.add_argument("--tolerance", type=float, help="a wide one lifts the accuracy budget")
    parser.add_argument("--peer", choices=["alone", "onnxsim"])
    given, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for path in given.models:
        options = {key: getattr(given, key) for key in ("target", "precision", "tolerance")}
        options["inputs"], start = path.with_suffix(".npz"), time.monotonic()
        with tempfile.TemporaryDirectory() as name:
            try:
                if given.peer:
                    row = alone(path, options, Path(name), given.peer == "onnxsim")
                else:
                    row = built(path, options, Path(name))
            except npufit.NpufitError as error:
                row = {"bundle": False, "cpu": 0, "error": str(error)}
        rows.append({"model": path.stem, "seconds": round(time.monotonic() - start), **row})
        print(json.dumps(rows[-1]), flush=True)
    print(summary(rows))


if __name__ == "__main__":
    main()
