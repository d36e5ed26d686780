"""`diff` against dump folders. Those of a board are made here, after the documented names."""

import json
import re

import numpy as np
import pytest
from onnx import numpy_helper

import npufit

from graphs import normal_inputs, of
from networks import (
    LAYOUTS,
    blocked,
    board_dump,
    small_face_net,
    spoil,
    tensors_of,
    tiled,
    transformer,
)


@pytest.fixture
def spoiled(save):
    """The original's path, a spoiled copy, its spoiled node, and the sample."""
    path = save(model := small_face_net())
    feeds = normal_inputs(path)
    return path, *spoil(model, feeds, np.random.default_rng(5)), feeds


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_board_dump_in_each_layout(spoiled, tmp_path, layout):
    path, other, node, feeds = spoiled
    result = npufit.diff(path, board_dump(tmp_path / "bad", other, feeds, layout), inputs=feeds)
    assert (result.first.node, result.unmatched, result.unmatched_other) == (node.name, (), ())
    good = board_dump(tmp_path / "good", small_face_net(), feeds, layout)
    assert npufit.diff(path, good, inputs=feeds).ok


def test_fused_layers_are_listed_and_the_conv_stands_for_them(save, tmp_path):
    path, other = save(small_face_net()), small_face_net()
    conv = other.graph.node[4]
    conv.input[2] = ""
    folder = board_dump(tmp_path / "d", other, feeds := normal_inputs(path), leave_out=["Conv"])
    np.save(folder / "099_Stray_thing_shape_5_float.npy", np.arange(5.0))
    result = npufit.diff(path, folder, inputs=feeds)
    assert (result.first.node, len(result.first.nodes)) == (conv.name, 2)
    assert conv.output[0] in result.unmatched
    assert result.unmatched_other == ("099_Stray_thing_shape_5_float.npy",)


def test_a_sequence_model_in_rockchips_own_shapes(save, tmp_path):
    path = save(model := transformer())
    other, node = spoil(model, feeds := normal_inputs(path), np.random.default_rng(1))
    (folder := tmp_path / "d").mkdir()
    for number, array in enumerate(tensors_of(other, feeds).values()):
        turned = array.transpose(0, 2, 1)[:, :, None] if array.ndim == 3 else array
        np.save(folder / f"{number}_Op_renamed{number}_shape_1_float.npy", turned.astype("f2"))
    assert npufit.diff(path, folder, inputs=feeds).first.node == node.name


@pytest.mark.parametrize("rows", [(20,), (2, 32)])
@pytest.mark.parametrize("flat", [False, True])
def test_ascends_matrices_in_fractal_nz(save, tmp_path, rows, flat):
    body = "[one] a = MatMul(x, w) [two] b = MatMul(a, v) [three] y = MatMul(b, u)"
    model, other = (of(body, (*rows, 8), w=(8, 40), v=(40, 32), u=(32, 5)) for _ in range(2))
    other.graph.node[1].input[1] = "bad"
    other.graph.initializer.append(numpy_helper.from_array(np.ones((40, 32), "f"), "bad"))
    feeds = normal_inputs(path := save(model))
    (folder := tmp_path / "d").mkdir()
    for node in other.graph.node:
        array = tiled(tensors_of(other, feeds)[node.output[0]].astype("f2"))
        np.save(
            folder / f"MatMul.{node.name}.5.2.17.output.0.npy", array.ravel() if flat else array
        )
    result = npufit.diff(path, folder, inputs=feeds)
    assert (result.first.nodes, result.layers[0].layout) == (("two",), "FRACTAL_NZ")


@pytest.mark.parametrize(
    "pattern",
    ["{0}.0.1700000000000000.npy", "Op.{0}.5.2.1700000000000000.output.0.npy", "Op.{0}.5.2.17.npy"],
)
def test_ascends_names(spoiled, tmp_path, pattern):
    path, other, node, feeds = spoiled
    (folder := tmp_path / "d" / "0").mkdir(parents=True)
    for layer, array in zip(other.graph.node, tensors_of(other, feeds).values(), strict=True):
        array = blocked(array, 16) if array.ndim == 4 else array
        np.save(folder / pattern.format(layer.name.replace("/", "_")), array.astype("f2"))
    result = npufit.diff(path, tmp_path / "d", inputs=feeds)
    assert (result.first.node, result.unmatched) == (node.name, ())


def write(folder, tensors):
    folder.mkdir()
    for name, array in tensors.items():
        np.save(folder / f"{re.sub('/', '_', name)}.npy", array)
    return folder


def as_int8(array):
    step = np.ptp(array) / 255
    return np.clip(np.round((array - array.min()) / step) - 128, -128, 127).astype(np.int8)


def test_integers_without_their_scales(save, tmp_path):
    path, other = save(small_face_net()), small_face_net()
    other.graph.node[5].op_type, feeds = "Abs", normal_inputs(path)
    del other.graph.node[5].input[1]
    firsts = []
    for place, model in enumerate((small_face_net(), other)):
        tensors = {name: as_int8(tensor) for name, tensor in tensors_of(model, feeds).items()}
        result = npufit.diff(path, write(tmp_path / str(place), tensors), inputs=feeds)
        firsts.append((result.precision, result.first and result.first.node))
    assert firsts == [("int8", None), ("int8", other.graph.node[5].name)]


MEAN, STD = (np.float32(numbers).reshape(3, 1, 1) for numbers in ([124, 116, 104], [58, 57, 57]))


@pytest.mark.parametrize(
    ("cause", "mistake"),
    [
        ("RGB/BGR", lambda x: x[:, ::-1]),
        ("RGB/BGR", lambda x: ((x * STD + MEAN)[:, ::-1] - MEAN) / STD),
        ("input layout", lambda x: x.transpose(0, 2, 3, 1).reshape(x.shape)),
        ("normalised twice", lambda x: (x - MEAN) / STD),
        ("normalised twice", lambda x: x / 255),
        ("normalised twice", lambda x: (x - MEAN / 255) / (STD / 255)),
        ("not normalised", lambda x: x * STD + MEAN),
        ("not normalised", lambda x: x * 255),
    ],
)
def test_a_mistake_at_the_input(save, tmp_path, cause, mistake):
    path = save(model := small_face_net())
    fed = {"x": np.ascontiguousarray(mistake((feeds := normal_inputs(path))["x"]))}
    folder = board_dump(tmp_path / "d", model, fed, leave_out=["Conv"])
    first = npufit.diff(path, folder, inputs=feeds).first
    assert (first.node, first.cause) == (model.graph.node[0].name, cause)


@pytest.mark.parametrize(
    ("cause", "mistake"),
    [("other input", lambda x: x[..., ::-1]), ("RGB/BGR", lambda x: x[:, ::-1])],
)
def test_a_dump_that_holds_its_input(save, tmp_path, cause, mistake):
    path = save(model := small_face_net())
    fed = {"x": np.ascontiguousarray(mistake((feeds := normal_inputs(path))["x"]))}
    folder = write(tmp_path / "d", fed | tensors_of(model, fed))
    result = npufit.diff(path, folder, inputs=feeds)
    assert (result.first.tensor, result.first.cause) == ("x", cause)
    assert "fault" not in [layer.status for layer in result.layers]
    assert npufit.diff(path, folder).ok


@pytest.mark.parametrize("stored", [lambda array: array.astype("f2"), as_int8])
def test_a_fused_relu_does_not_hide_the_cause(save, tmp_path, stored):
    body = "[conv] a = Conv(x, w) b = Relu(a) c = Conv(b, v) y = Relu(c)"
    path = save(model := of(body, (1, 3, 12, 12), w=(8, 3, 3, 3), v=(8, 8, 1, 1)))
    tensors = tensors_of(model, {"x": (feeds := normal_inputs(path))["x"][:, ::-1].copy()})
    folder = write(tmp_path / "d", {name: stored(tensors[name]) for name in "by"})
    first = npufit.diff(path, folder, inputs=feeds).first
    assert (first.node, first.tensor, first.cause) == ("conv", "b", "RGB/BGR")


def test_a_spoiled_first_layer_is_no_mistake_at_the_input(save, tmp_path):
    models = [of("y = Conv(x, w)", (1, 3, 8, 8), w=(8, 3, 3, 3), seed=seed) for seed in (0, 1)]
    first = npufit.diff(*map(save, models)).first
    assert (first.tensor, first.cause) == ("y", None)


def test_saturation_and_overflow(save, tmp_path):
    path = save(model := of("a = Mul(x, k) [square] b = Mul(a, a) y = Sqrt(b)", k=200.0))
    feeds = normal_inputs(path)
    first = npufit.diff(path, board_dump(tmp_path / "o", model, feeds), inputs=feeds).first
    assert (first.node, first.cause) == ("square", "overflow")
    clipped = write(tmp_path / "s", {"a": (feeds["x"] * 200).clip(-150, 150)})
    assert npufit.diff(path, clipped, inputs=feeds).first.cause == "saturation"


def test_a_mask_that_fp16_makes_infinite_is_no_fault(save, tmp_path):
    mask = np.triu(np.full((8, 8), np.finfo("f4").min), 1)
    path = save(model := of("a = Add(x, mask) y = Softmax(a)", mask=mask))
    feeds = normal_inputs(path)
    with np.errstate(over="ignore"):
        tensors = {name: tensor.astype("f2") for name, tensor in tensors_of(model, feeds).items()}
    assert npufit.diff(path, write(tmp_path / "d", tensors), inputs=feeds).ok


@pytest.mark.parametrize(
    ("files", "words"),
    [({}, "holds no .npy"), ({"thing": np.ones(7)}, "nothing can be compared")],
)
def test_a_folder_with_nothing_to_compare(save, tmp_path, files, words):
    path = save(small_face_net())
    with pytest.raises(npufit.NpufitError, match=words):
        npufit.diff(path, write(tmp_path / "d", files), inputs=normal_inputs(path))


@pytest.fixture
def bundle(save, tmp_path):
    model = of("[first] a = Relu(x) y = Tanh(a)")
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = "../层 <a>:0"
    path = save(model)
    return path, npufit.build(path, "cpu", tmp_path / "bundle").bundle, normal_inputs(path)


def test_run_dump_makes_its_folder_with_safe_names(bundle, tmp_path):
    path, built, feeds = bundle
    for _ in range(2):  # the second replaces the first
        folder = npufit.run(built, feeds, dump=tmp_path / "new" / "dump").dump
    index = json.loads((folder / "index.json").read_text())
    assert [tensor["name"] for tensor in index["tensors"]] == ["x", "../层 <a>:0", "y"]
    assert all(re.fullmatch(r"\w+\.npy", tensor["file"], re.ASCII) for tensor in index["tensors"])
    assert len(npufit.diff(path, folder).layers) == len(npufit.diff(path, built).layers) == 2


def test_a_dump_replaces_no_other_folder(bundle, tmp_path):
    _, built, feeds = bundle
    mine = write(tmp_path / "mine", feeds)
    for folder in (mine, built, built / "inside", tmp_path):
        with pytest.raises(npufit.NpufitError, match="--dump"):
            npufit.run(built, feeds, dump=folder)
    assert [path.name for path in mine.iterdir()] == ["x.npy"]


def test_an_index_cannot_reach_outside(bundle, tmp_path):
    path, built, feeds = bundle
    index = npufit.run(built, feeds, dump=tmp_path / "dump").dump / "index.json"
    index.write_text(index.read_text().replace('"0000_x.npy"', '"../outside.npy"'))
    with pytest.raises(npufit.NpufitError, match="outside its folder"):
        npufit.diff(path, index.parent)
