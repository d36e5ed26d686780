"""`npufit verify` and the exported `verify` in C give one verdict on the same outputs."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import npufit
from npufit.files import sha256

from c_projects import exported
from graphs import normal_inputs, of, run

pytestmark = pytest.mark.board("cmake")
RELEASED = Path(__file__).parents[1] / "released" / "9d7565f"


class Twins:
    """A bundle and its export, whose model can be made to give any answer."""

    def __init__(self, bundle):
        self.bundle, self.project = bundle, exported(bundle, sanitize=False)
        self.model = onnx.load(bundle / "model.onnx")
        self.built = run(bundle / "model.onnx", dict(np.load(bundle / "sample.npz")))["y"]
        self.wanted = np.load(bundle / "answer.npz")["output/y"]

    def verdicts(self, answer):
        model = onnx.ModelProto.FromString(self.model.SerializeToString())
        (last,) = (node for node in model.graph.node if "y" in node.output)
        last.output[0] = "unused"
        constant = onnx.numpy_helper.from_array(answer.astype(self.wanted.dtype), "answer")
        model.graph.initializer.append(constant)
        model.graph.node.append(onnx.helper.make_node("Identity", ["answer"], ["y"]))
        for folder in (self.bundle, self.project.folder / "model"):
            onnx.save(model, folder / "model.onnx")
        manifest = json.loads((self.bundle / "manifest.json").read_text())
        manifest["files"]["model.onnx"] = sha256(self.bundle / "model.onnx")
        (self.bundle / "manifest.json").write_text(json.dumps(manifest))
        # The swapped file fails its checksum in C, and the last line says if that is all.
        last = self.project.verify().stdout.splitlines()[-1]
        assert "not the files" in last or "does not give the original's answers" in last
        return npufit.verify(self.bundle).ok, "not the files" in last

    def check(self, honest, faults):
        got = {name: self.verdicts(outputs) for name, outputs in (honest | faults).items()}
        assert got == {name: (name in honest, name in honest) for name in got}


@pytest.fixture
def twins(save, tmp_path):
    def twins(model, **options):
        path = save(model)
        inputs = [normal_inputs(path, seed) for seed in range(20)]
        return Twins(npufit.build(path, "cpu", tmp_path / "b", inputs=inputs, **options).bundle)

    return twins


def changed(array, place, value):
    array = array.copy()
    array[place] = value
    return array


def noisy(array, size):
    return array + size * np.random.default_rng(0).standard_normal(array.shape)


@pytest.mark.parametrize("options", [{}, {"tolerance": 0.02}], ids=["by default", "tolerance"])
def test_a_picture_behind_an_offset(twins, options):
    body = "c = Conv<pads = [1, 1, 1, 1]>(x, w) y = Add(c, offset)"
    both = twins(of(body, (1, 3, 16, 16), w=(4, 3, 3, 3), offset=200.0), **options)
    y = both.built
    faults = {
        "dead row": changed(y, np.s_[0, :, 5], 200),
        "dead channel": changed(y, np.s_[0, 2], 200),
        "wrong border": changed(y, np.s_[..., -1], y[..., -2]),
        "NaN": changed(y, (0, 1, 2, 3), np.nan),
        "infinity": changed(y, (0, 1, 2, 3), np.inf),
        "peaks cut off": np.minimum(y, np.percentile(y, 98)),
    }
    both.check({"as built": y, "rounded otherwise": noisy(y, 3e-5)}, faults)


@pytest.mark.parametrize("options", [{}, {"tolerance": 0.05}], ids=["by default", "tolerance"])
def test_a_picture_in_int8(twins, options):
    model = of("y = Conv<pads = [1, 1, 1, 1]>(x, w)", (1, 3, 16, 16), w=(4, 3, 3, 3))
    both = twins(model, precision="int8", **options)
    y, error = both.built, (both.built - both.wanted).std()
    faults = {
        "dead channel": changed(y, np.s_[0, 2], 0),
        "wrong border": changed(y, np.s_[..., -1], 0),
        "NaN": changed(y, (0, 1, 2, 3), np.nan),
        "gain": y * 1.1,
    }
    both.check({"as built": y, "rounded otherwise": noisy(both.wanted, error)}, faults)


def test_a_changed_top_class_in_int8(twins):
    # Two classes lead by far. Their gap is small beside the noise that all the scores may have.
    bias = changed(np.zeros(200, np.float32), np.s_[:2], [12, 12.01])
    both = twins(of("y = Gemm(x, w, bias)", (1, 16), w=(16, 200), bias=bias), precision="int8")
    y = both.built
    faults = {
        "top classes swapped": changed(y, np.s_[0, :2], y[0, 1::-1]),
        "dead class": changed(y, (0, y.argmax()), 0),
    }
    both.check({"as built": y, "the original": both.wanted}, faults)


def test_a_dead_class_among_probabilities(twins):
    both = twins(of("s = MatMul(x, w) y = Softmax(s)", (1, 6, 24), w=(24, 40)))
    y = both.built
    both.check({"rounded otherwise": y * (1 + 1e-6)}, {"dead": changed(y, np.s_[..., 11], 0)})


def test_a_bundle_of_the_first_release(tmp_path):
    both = Twins(shutil.copytree(RELEASED / "near-ties", tmp_path / "b"))
    honest = {"as built": both.wanted, "the near-tie": np.array([[1]])}
    both.check(honest, {"another class": np.array([[2]])})
