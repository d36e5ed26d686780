"""Writes the folder 9d7565f, but for bundle-1, with the npufit of commit 9d7565f.

They stand for what users hold, so never write them with a later npufit. With that commit checked
out in OLD, and with OpenVINO and rknn-toolkit2 installed:

    PYTHONPATH=OLD/src:tests/models:tests/helpers python tests/released/make_9d7565f.py
"""

import os
from pathlib import Path

import numpy as np
import onnx

import npufit
from npufit.backends.copy import backend as copy_backend
from npufit.runtime.manifest import FORMAT_VERSION

import surface
from graphs import make, of, unfold

HERE = Path(__file__).resolve().parent / "9d7565f"
IMAGE = (1, 3, 8, 8)
CONV = "[conv] c = Conv<pads = [1,1,1,1]>(x, w)"
MODELS = {
    "net": of(f"{CONV} [last] y = Relu(c)", IMAGE, w=(4, 3, 3, 3)),
    "other": of(f"{CONV} [last] y = Tanh(c)", IMAGE, w=(4, 3, 3, 3)),
    "negative": of(f"{CONV} [last] y = Neg(c)", IMAGE, w=(4, 3, 3, 3)),
    "softplus": of(f"{CONV} [last] y = Softplus(c)", IMAGE, w=(4, 3, 3, 3)),
    "dilated": of(
        f"{CONV} [pool] y = MaxPool<kernel_shape = [3,3], dilations = [2,2]>(c)",
        IMAGE,
        w=(4, 3, 3, 3),
    ),
    "product": of(
        f"{CONV} [product] p = MatMul(c, m) [last] y = Conv(p, v)",
        IMAGE,
        w=(4, 3, 3, 3),
        m=(8, 8),
        v=(4, 4, 3, 3),
    ),
    "patches": unfold((1, 1, 12, 12), (5, 5)),
    "best": make(
        "(float[1,3] x) => (int64[1,1] y)", "a = Add(x, k) y = ArgMax<axis = 1>(a)", k=[0.0, 0, 0]
    ),
    "qdq": of(
        """p = QuantizeLinear(x, step, zero) d = DequantizeLinear(p, step, zero) c = Conv(d, w)
           q = QuantizeLinear(c, steps, zeros) y = DequantizeLinear(q, steps, zeros)""",
        IMAGE,
        w=(4, 3, 1, 1),
        step=0.03,
        zero=np.array(-4, np.int8),
        steps=[0.01, 0.02, 0.03, 0.04],
        zeros=np.array([0, 3, -5, 9], np.int8),
    ),
}
INT8 = {"precision": "int8", "inputs": "x.npy"}
BUNDLES = {
    "onnxruntime-fp32": ("net", "cpu", {"engine": "onnxruntime"}),
    "onnxruntime-int8": ("net", "cpu", {"engine": "onnxruntime", **INT8}),
    "openvino-fp32": ("net", "cpu", {"engine": "openvino"}),
    "openvino-int8": ("net", "cpu", {"engine": "openvino", **INT8}),
    "strided-copy": ("patches", "cpu", {}),
    "near-ties": ("best", "cpu", {"inputs": {"x": [[5, 4.9999, 0]]}}),
    "not-compiled": ("net", "rk3588", {"compiler": False}),
    "several-parts": (
        "product",
        "rk3588",
        {"compiler": False, "place": ["Conv=npu", "MatMul=cpu"]},
    ),
}
# A description of a chip, which `probe` then corrects: the compiler does run Softplus on the NPU.
BASE_PROFILE = 'format = 1\ninherits = "rk3588"\n[operators]\nSoftplus = "refused"\n'


def write_files():
    Path("models").mkdir(exist_ok=True)
    for name, model in MODELS.items():
        onnx.save(model, f"models/{name}.onnx")
    np.save("x.npy", np.random.default_rng(0).standard_normal((16, *IMAGE[1:]), "f"))
    copy_backend._LARGE = 1  # else only an output of 4 MB becomes a copy
    for name, (model, target, options) in BUNDLES.items():
        result = npufit.build(f"models/{model}.onnx", target, name, **options)
        assert result.ok, result
        result.report.unlink()
    Path("strip").mkdir(exist_ok=True)
    assert npufit.strip("models/qdq.onnx", "strip/integers.onnx").ok
    Path("base.toml").write_text(BASE_PROFILE)
    Path("profile.toml").write_text('format = 1\ninherits = "base.toml"\n')
    npufit.probe("profile.toml", "probed.toml", operators=["Softplus", "MaxPool"], threads=1)
    Path("probed.toml").replace("profile.toml")


if __name__ == "__main__":
    assert FORMAT_VERSION == 1, "this is not the released npufit"
    os.chdir(HERE)
    write_files()
    surface.write_record(HERE, surface.COMMANDS_OF_9D7565F)
