"""How often `diff` names a spoiled node, and how often it blames rounding.

    python benchmarks/locating.py [MODEL.onnx ...]

Without a model it takes a generated face network and a generated transformer.
"""

import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import npufit
from npufit.analysis.random_samples import seeded_samples
from npufit.graph.io import load_model

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "models"))
from networks import board_dump, face_net, in_halves, spoil, transformer

SPOILED, ROUNDED = 50, 20


def firsts(path, other, feeds, scratch):
    """The node that `diff` names from the model, and from its dumps in each layout."""
    onnx.save(other, scratch / "other.onnx")
    yield "model", npufit.diff(path, scratch / "other.onnx", inputs=feeds).first


def dumps(path, other, feeds, scratch):
    for layout in ("NCHW", "NHWC"):
        folder = board_dump(scratch / layout, other, feeds, layout)
        yield layout, npufit.diff(path, folder, inputs=feeds).first
        shutil.rmtree(folder)


def measure(path, scratch):
    model, named, blamed = onnx.load(path), Counter(), Counter()
    samples = seeded_samples(load_model(path).model.graph, SPOILED)
    for seed, feeds in enumerate(samples):
        other, node = spoil(model, feeds, np.random.default_rng(seed))
        for way, first in (
            *firsts(path, other, feeds, scratch),
            *dumps(path, other, feeds, scratch),
        ):
            named[way] += (right := first is not None and first.node == node.name)
            if not right:
                print(f"  seed {seed}, {way}: {node.name} was spoiled, and it says {first}")
    for feeds in samples[:ROUNDED]:
        rounded = firsts(path, in_halves(model), feeds, scratch)
        for way, first in (*rounded, *dumps(path, model, feeds, scratch)):
            blamed[way] += first is not None
    print(f"{path.name}: of {SPOILED} named {dict(named)}; of {ROUNDED} blamed {dict(blamed)}")


def main():
    with tempfile.TemporaryDirectory() as folder:
        scratch, paths = Path(folder), [*map(Path, sys.argv[1:])]
        for make in () if paths else (face_net, transformer):
            paths.append(scratch / f"{make.__name__}.onnx")
            onnx.save(make(), paths[-1])
        for path in paths:
            measure(path, scratch)


if __name__ == "__main__":
    main()
