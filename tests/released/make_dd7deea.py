"""Writes the folder dd7deea with the npufit of that commit.

Its files stand for what users hold, so never write them with a later npufit. With that commit
checked out in OLD, and with the extras and rknn-toolkit2 installed:

    PYTHONPATH=OLD/src:tests/models:tests/helpers python tests/released/make_dd7deea.py
"""

import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx

import npufit
from npufit.backends.tvm import machine

import surface
from decoders import decoder
from graphs import any_width, cell, make, of
from tails import sample, vocoder

HERE = Path(__file__).resolve().parent / "dd7deea"
IMAGE = (1, 3, 8, 8)
RANDOM = np.random.default_rng(0)
MODELS = {
    "cell": cell(),
    "wide": any_width(),
    "causal": make(
        "(float[1,4,T] x) => (float[1,4,T] y)",
        "a = Conv<pads = [2, 0]>(x, w) y = Tanh(a)",
        w=(4, 4, 3),
    ),
    "noisy": make(
        "(float[1,6] x, float[1] gain) => (float[1,6] y)",
        "draw = RandomNormalLike(x) scaled = Mul(x, gain) y = Add(scaled, draw)",
    ),
    "decoder": decoder(mask=True, positions=True),
    "vocoder": vocoder(),
    "mobile": of("a = Conv(x, p) y = Conv<group = 8>(a, d)", IMAGE, p=(8, 3, 1, 1), d=(8, 1, 3, 3)),
    "classes": of("f = Flatten(x) s = MatMul(f, w) y = Softmax(s)", IMAGE, w=(192, 3)),
}
STEPS = {"x": RANDOM.standard_normal((32, 1, 16), "f"), "h": np.full((1, 32), 0.25, "f")}
STATE = {"state": {"h": "h_out"}, "inputs": "steps.npz"}
INT8 = {"precision": "int8", "inputs": {"x": RANDOM.standard_normal((32, *IMAGE), "f")}}
SENTENCES = [sample(length) for length in (40, 120)]
BUNDLES = {
    "state": ("cell", "cpu", STATE),
    "shapes": ("wide", "cpu", {"shapes": {"x": [[1, 3, 8, 4], [1, 3, 8, 10]]}}),
    "padded": ("causal", "cpu", {"shapes": {"x": [[1, 4, 8], [1, 4, 20]]}}),
    "noise": ("noisy", "cpu", {"constants": {"gain": [3.0]}}),
    "decoder": ("decoder", "cpu", {"max_length": 8}),
    "int8": ("classes", "cpu", INT8),
    "tvm": ("mobile", "cpu", {"engine": "tvm", "threads": 2}),
    "windows": ("vocoder", "rk3588", {"compiler": False, "inputs": SENTENCES}),
    "state-in-parts": ("cell", "rk3588", {"compiler": False, "place": ["update=cpu"], **STATE}),
}


def write_files():
    Path("models").mkdir(exist_ok=True)
    for name, model in MODELS.items():
        onnx.save(model, f"models/{name}.onnx")
    np.savez("steps.npz", **STEPS)
    Path("labels.csv").write_text("".join(f"{index},{index % 3}\n" for index in range(16)))
    for name, (model, target, options) in BUNDLES.items():
        result = npufit.build(f"models/{model}.onnx", target, name, **options)
        assert result.ok, result
        result.report.unlink()


if __name__ == "__main__":
    assert not Path(npufit.__file__).parents[2].joinpath("CHANGELOG.md").exists(), "too new"
    HERE.mkdir(exist_ok=True)
    os.chdir(HERE)
    # TVM's library is for AVX2, so that it runs on more machines.
    with patch("npufit.backends.tvm.machine._V4", machine._V3):
        write_files()
    surface.write_record(HERE, surface.COMMANDS)
