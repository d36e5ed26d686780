"""Each family's tail gives what a plain decoding gives, and other models get none."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_static

from npufit import NpufitError
from npufit.importing.source import open_source
from npufit.options import Options
from npufit.profiles.load import load_profile

import detectors as d
from graphs import make, run

SHOWN = {
    "v8": (d.yolov8, "yolov8"),
    "v8 in shares": (partial(d.yolov8, "pose", shares=True), "yolov8"),
    "v8 with its fields last": (partial(d.yolov8, fields_last=True), "yolov8"),
    "v8 pose": (partial(d.yolov8, "pose"), "yolov8"),
    "v8 masks": (partial(d.yolov8, "masks"), "yolov8"),
    "v8 cut": (d.yolov8_cut, "yolov8"),
    "v8 cut, one map a stride": (partial(d.yolov8_cut, joined=True), "yolov8"),
    "v8 cut pose": (partial(d.yolov8_cut, "pose"), "yolov8"),
    "v8 cut masks": (partial(d.yolov8_cut, "masks"), "yolov8"),
    "26 cut": (partial(d.yolov8_cut, bins=1), "yolo26"),
    "class numbers": (d.with_class_numbers, "yolov8"),
    "the best rows": (partial(d.with_class_numbers, best=30), "yolov8"),
    "listed": (d.listed, "boxes"),
    "v5": (d.yolov5, "yolov5"),
    "yolox": (d.yolox, "yolox"),
    "yolox cut": (partial(d.yolox, cut=True), "yolox"),
    "mediapipe": (d.mediapipe, "mediapipe"),
    "mediapipe with idle anchors": (partial(d.mediapipe, idle=True), "mediapipe"),
    "mediapipe after DepthToSpace": (d.mediapipe_shuffled, "mediapipe"),
    "detr": (d.detr, "detr"),
}
NOT_SHOWN = {
    "yolov5": (partial(d.yolov5, cut=True), None),
    "ssd": (d.ssd, d.SSD_ANCHORS),
    "ssd-yx": (partial(d.ssd, y_first=True), ",".join(map(str, d.SSD_ANCHORS))),
}


def tail_of(path, **options):
    return open_source(path, load_profile("cpu"), Options().updated(std=255, **options)).tail


def assert_decodes(path, decoder, plain):
    x = np.float32(d.picture(1).transpose(2, 0, 1)[None] / 255)
    outputs = run(path, {"x": x})
    boxes, scores, *more = plain([array.copy() for array in outputs.values()])
    threshold = float(np.quantile(scores.max(1), 0.8)) + 1e-4
    kept = np.flatnonzero(scores.max(1) >= threshold)
    found = decoder.detections(decoder.rows(outputs, threshold), threshold)
    np.testing.assert_allclose(found.boxes, boxes[kept], atol=1e-3)
    np.testing.assert_allclose(found.scores, scores[kept].max(1), atol=1e-5)
    assert found.classes.tolist() == scores[kept].argmax(1).tolist() != []
    own = found.coefficients if found.keypoints is None else found.keypoints
    if more and more[0].size:
        np.testing.assert_allclose(own, more[0][kept], atol=1e-3)
    else:
        assert own is None
    assert decoder.tail.program is not None
    assert decoder.agrees_with_graph(outputs)
    onnxruntime.InferenceSession(decoder.graph)


@pytest.mark.parametrize("kind", SHOWN)
def test_the_graph_shows_the_family_and_its_name_gives_the_same(save, kind):
    model, plain = SHOWN[kind][0]()
    decoder = tail_of(path := save(model)).decoder
    assert decoder.decoding.family == SHOWN[kind][1]
    assert_decodes(path, decoder, plain)
    assert_decodes(path, tail_of(path, decode=SHOWN[kind][1]).decoder, plain)


@pytest.mark.parametrize("kind", ["v5", "v8", "v8 with its fields last", "yolox", "mediapipe"])
def test_a_quantized_detector_keeps_its_family(save, tmp_path, kind):
    model, plain = SHOWN[kind][0]()
    samples = ({"x": np.float32(d.picture(n).transpose(2, 0, 1)[None] / 255)} for n in range(4))
    reader = SimpleNamespace(get_next=partial(next, samples, None))
    layers = ["Add", "Conv", "Mul", "Sigmoid"]
    quantize_static(save(model), path := tmp_path / "q.onnx", reader, op_types_to_quantize=layers)
    decoder = tail_of(path).decoder
    assert decoder.decoding.family == SHOWN[kind][1]
    assert_decodes(path, decoder, plain)


@pytest.mark.parametrize("name", NOT_SHOWN)
def test_anchors_are_never_guessed_and_the_advice_works(save, name):
    model, plain = NOT_SHOWN[name][0]()
    choice = tail_of(path := save(model))
    assert choice.decoder is None
    assert name in choice.advice
    assert_decodes(path, tail_of(path, decode=name, anchors=NOT_SHOWN[name][1]).decoder, plain)


@pytest.mark.parametrize("kind", [kind for kind in SHOWN if kind not in ("detr", "listed")])
def test_rows_under_the_threshold_are_not_decoded(save, kind):
    decoder = tail_of(path := save(SHOWN[kind][0]()[0])).decoder
    outputs = run(path, {"x": np.float32(d.picture(1).transpose(2, 0, 1)[None] / 255)})
    assert len(decoder.rows(outputs, 0.9)["boxes"]) < len(decoder.rows(outputs)["boxes"]) / 2


def _pyramid(net):
    return [net.op("Relu", net.head(stride, 64)) for stride in d.STRIDES]


@pytest.mark.parametrize(
    "ends",
    [
        _pyramid,
        lambda net: [net.head(stride, 24) for stride in (8, 8)],
        lambda net: [net.flat(32)],
        lambda net: [net.op("Softmax", net.op("MatMul", net.flat(32), np.ones((126, 20))))],
        lambda net: [net.by_anchor((1, 1, 1), 64), net.by_anchor((1, 1, 1), 1)],
        lambda net: [net.op("Sigmoid", net.head(4, 21))],
        lambda net: [net.op("Softmax", net.op("Transpose", net.flat(30), perm=[0, 2, 1]))],
        lambda net: [
            net.op("Concat", d._v8_boxes(net), net.op("Sigmoid", net.flat(3)), net.flat(1), axis=1)
        ],
    ],
    ids=[
        "features",
        "two maps",
        "tokens",
        "a text after attention",
        "descriptors",
        "a mask",
        "a text",
        "turned boxes",
    ],
)
def test_other_models_get_no_boxes(save, ends):
    net = d.Net()
    assert tail_of(save(net.model(*ends(net)))).decoder is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"decode": "yolo9000"}, "no ONNX file and no name"),
        ({"decode": "missing.onnx"}, "is not a file"),
        ({"decode": "yolov8"}, "does not fit the model's outputs"),
        ({"decode": "ssd"}, "each of its 4 kinds of anchor"),
        ({"decode": "ssd", "anchors": "1,2,x"}, "--anchors: cannot read"),
        ({"decode": "ssd", "anchors": d.SSD_ANCHORS, "names": ["a"]}, "--names has 1 names"),
        ({"threshold": 50}, "from 0 to 1"),
    ],
)
def test_a_wrong_option_says_what_to_give(save, options, words):
    with pytest.raises(NpufitError, match=words):
        tail_of(save(d.ssd()[0]), **options)


@pytest.mark.parametrize(
    ("signature", "body", "words"),
    [
        ("(float[1,6,96] z) => (float[1,6,96] scores)", "scores = Relu(z)", "no such output"),
        (
            "(float[1,7,96] y0) => (float[1,7,96] scores)",
            "scores = Relu(y0)",
            "model gives float32",
        ),
        ("(float[1,6,96] y0) => (float[1,6,96] boxes)", "boxes = Relu(y0)", "lacks the output"),
        (
            "(float[1,6,96] y0) => (float[1,6,96] boxes, float[1,6,96] scores)",
            "boxes = Relu(y0) scores = Relu(y0)",
            r"`boxes` of .* is \[1, 6, 96\]",
        ),
    ],
)
def test_a_file_that_breaks_the_contract_is_refused(save, signature, body, words):
    with pytest.raises(NpufitError, match=words):
        tail_of(save(d.red_finder()), decode=save(make(signature, body)))


def test_a_normalisation_that_integers_cannot_hold_says_what_to_give(save):
    path = save(d.taking_bytes(d.red_finder(), "int8", scale=1 / 100))
    with pytest.raises(NpufitError, match="give --mean 128 --std 1"):
        tail_of(path)
    options = Options().updated(mean=128, std=1)
    assert open_source(path, load_profile("cpu"), options).camera.mean == (128,) * 3
