"""`npufit verify` and the exported `verify` in C give one verdict on the same outputs."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import npufit
from npufit.files import sha256

import detectors as d
from c_projects import exported
from graphs import normal_inputs, of, run

pytestmark = pytest.mark.board("cmake")
RELEASED = Path(__file__).parents[1] / "released" / "9d7565f"


class Twins:
    """A bundle and its export, whose model can be made to give any answer."""

    def __init__(self, bundle, name="y"):
        self.bundle, self.project = bundle, exported(bundle, sanitize=False)
        self.model = onnx.load(bundle / "model.onnx")
        self.outputs = run(bundle / "model.onnx", dict(np.load(bundle / "sample.npz")))
        self.name, self.built = name, self.outputs[name]
        self.wanted = np.load(bundle / "answer.npz")[f"output/{name}"]

    def verdicts(self, answer):
        model = onnx.ModelProto.FromString(self.model.SerializeToString())
        (last,) = (node for node in model.graph.node if self.name in node.output)
        last.output[0] = "unused"
        constant = onnx.numpy_helper.from_array(answer.astype(self.wanted.dtype), "answer")
        model.graph.initializer.append(constant)
        model.graph.node.append(onnx.helper.make_node("Identity", ["answer"], [self.name]))
        for folder in (self.bundle, self.project.folder / "model"):
            onnx.save(model, folder / "model.onnx")
        manifest = json.loads((self.bundle / "manifest.json").read_text())
        manifest["files"]["model.onnx"] = sha256(self.bundle / "model.onnx")
        (self.bundle / "manifest.json").write_text(json.dumps(manifest))
        # The swapped file fails its checksum in C, and the last line says if that is all.
        self.printed = self.project.verify().stdout
        last = self.printed.splitlines()[-1]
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


def red_faces(save, tmp_path, **options):
    """As MediaPipe's: one row finds a red cell, and the logits of the others are far under 0."""
    net, counts = d.Net(), (2, 6, 1)
    boxes = net.op("Add", net.by_anchor(counts, 8, 0, 0.2), np.array([0, 0, 20, 20, 0, 0, 0, 0]))
    maps = []
    for stride, count in zip(d.STRIDES, counts, strict=True):
        colours = net.op("AveragePool", "x", kernel_shape=[stride] * 2, strides=[stride] * 2)
        weights = changed(np.zeros((count, 3, 1, 1)), (0, 0), 66)
        logits = net.op("Conv", colours, weights, np.full(count, -60))
        maps.append(net.op("Reshape", net.op("Transpose", logits, perm=[0, 2, 3, 1]), [1, -1, 1]))
    (folder := tmp_path / "pictures").mkdir()
    for n in range(4):
        pixels = changed(d.picture(n) // 2, np.s_[8:16, 8 * n : 8 * n + 8, 0], 255)
        Image.fromarray(pixels).save(folder / f"{n}.png")
    path = save(net.model(boxes, net.op("Concat", *maps, axis=1)))
    options |= {"std": 255, "inputs": folder, "precision": "int8", "decode": "mediapipe"}
    return npufit.build(path, "cpu", tmp_path / "b", **options).bundle


def test_the_detections_in_int8(save, tmp_path):
    both = Twins(red_faces(save, tmp_path), "y1")
    assert "note:" not in both.project.assert_verifies()
    y, face = both.built, (0, both.built.argmax())
    faults = {"false": changed(y, (0, y.argmin()), 6)}
    both.check({"as built": y, "rounded otherwise": noisy(y, 0.5)}, faults)
    assert "0 lost and 1 new" in both.printed
    both.check({}, {"lost": changed(y, face, -1)})
    assert "1 lost and 0 new" in both.printed

    both.name, y = "y0", both.outputs["y0"]
    faults = {"moved": changed(y, (*face, 0), y[face][0] + 2)}
    both.check({"rounded otherwise": noisy(y, 0.02)}, faults)
    assert "the boxes have moved" in both.printed


def test_verify_says_when_it_has_not_compared_the_detections(save, tmp_path):
    project = exported(red_faces(save, tmp_path, tolerance=0.1), sanitize=False)
    assert "does not verify its detections" in project.assert_verifies()


def test_a_dead_class_among_probabilities(twins):
    both = twins(of("s = MatMul(x, w) y = Softmax(s)", (1, 6, 24), w=(24, 40)))
    y = both.built
    both.check({"rounded otherwise": y * (1 + 1e-6)}, {"dead": changed(y, np.s_[..., 11], 0)})


def test_a_bundle_of_the_first_release(tmp_path):
    both = Twins(shutil.copytree(RELEASED / "near-ties", tmp_path / "b"))
    honest = {"as built": both.wanted, "the near-tie": np.array([[1]])}
    both.check(honest, {"another class": np.array([[2]])})
