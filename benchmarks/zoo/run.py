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
import onnx_ir as ir

import npufit


def alone(path, options, scratch, simplified):
    """The vendor's compiler on the file, which is only brought to an opset that it takes."""
    from npufit.building.search.fitting import newest_opset
    from npufit.graph.opsets.convert import convert
    from npufit.graph.queries import opset_of
    from npufit.job.target import choose_target
    from npufit.options import Options

    model = onnx.load(path)
    if simplified:
        import onnxsim

        model = onnxsim.simplify(model)[0]
    model = ir.from_proto(onnx.shape_inference.infer_shapes(model, data_prop=True))
    newest = newest_opset(choose_target(options["target"], Options.of(options).target))
    if opset_of(model) > newest:
        model, _ = convert(model, newest)
    ir.save(model, path := scratch / path.name)
    predicted, result = npufit.check(path, **options), npufit.check(path, compiler=True, **options)
    builds = result.layers is not None
    return {
        "bundle": builds and all(comparison.agrees for comparison in result.comparisons),
        "cpu": result.layers.cpu if builds else 0,
        "predicted_clean": predicted.ok,
        "falsely_refused": any(map(is_refusal, predicted.findings))
        and not any(map(is_refusal, result.findings)),
    }


def is_refusal(finding):
    return finding.verdict == "refused"


def built(path, options, scratch, **for_the_build):
    predicted = npufit.check(path, **options).findings
    unfixed = [f for f in predicted if f.verdict in ("cpu", "refused", "wrong") and not has_fix(f)]
    result = npufit.build(path, output=scratch / "bundle", **for_the_build, **options)
    estimate = result.estimate
    return {
        "bundle": result.bundle is not None,
        "cpu": result.layers.cpu if result.layers else 0,
        "parts": len(result.parts),
        "npu_parts": sum(part.device == "npu" for part in result.parts) if result.parts else 1,
        "verified": result.verified,
        "npu_share": result.npu_share,
        "domain": {name: str(bounds) for name, bounds in result.domain.items()},
        "predicted_clean": not unfixed,
        "estimate": estimate and estimate.seconds,
        "slower": sum(
            rewrite.cost_after.seconds > rewrite.cost_before.seconds
            for rewrite in result.rewrites
            if estimate and rewrite.cost_after and rewrite.cures == "cpu"
        ),
        "rules": Counter(rewrite.code for rewrite in result.rewrites),
        "causes": Counter(f"{f.code} {f.operator}" for f in result.findings if f.verdict != "risk"),
        "uncured": Counter(f"{finding.code} {finding.operator}" for finding in unfixed),
    }


def has_fix(finding):
    return finding.fixed_by in ("fix", "build")


def summary(rows):
    made = [row for row in rows if row["bundle"]]
    clean = [row for row in made if not row["cpu"]]
    right = sum(row.get("predicted_clean") == (row in clean) for row in rows)
    whole = sum(row.get("npu_parts", 1) == 1 for row in made)
    return (
        f"{len(rows)} models: {len(made)} get a bundle, {whole} in one NPU part, "
        f"{len(clean)} have nothing on the CPU, "
        f"{sum(row['cpu'] for row in made)} CPU layers; `check` predicts {right}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--target", default="rk3588")
    parser.add_argument("--precision")
    parser.add_argument("--tolerance", type=float, help="a wide one lifts the accuracy budget")
    parser.add_argument("--budget", type=float, help="seconds for each model's search")
    parser.add_argument("--vendor-option", action="append", default=[], metavar="K=V")
    parser.add_argument("--peer", choices=["alone", "onnxsim"])
    given, rows = parser.parse_args(), []
    vendor_options = dict(option.split("=", 1) for option in given.vendor_option)
    for_the_build = {"vendor_options": vendor_options, "budget": given.budget}
    warnings.simplefilter("ignore")
    for path in given.models:
        options = {key: getattr(given, key) for key in ("target", "precision", "tolerance")}
        options["inputs"], start = path.with_suffix(".npz"), time.monotonic()
        with tempfile.TemporaryDirectory() as name:
            try:
                if given.peer:
                    row = alone(path, options, Path(name), given.peer == "onnxsim")
                else:
                    row = built(path, options, Path(name), **for_the_build)
            except npufit.NpufitError as error:
                row = {"bundle": False, "cpu": 0, "error": str(error)}
        rows.append({"model": path.stem, "seconds": round(time.monotonic() - start), **row})
        print(json.dumps(rows[-1]), flush=True)
    print(summary(rows))


if __name__ == "__main__":
    main()
