import numpy as np
import onnx
import pytest

import npufit
from npufit.graph.io import load_model

from graphs import assert_same, make, normal_inputs, operators, small_net


def test_external_data_is_read_and_the_result_stands_alone(save, tmp_path):
    path = save(small_net(), save_as_external_data=True, location="w.bin", size_threshold=0)
    result = npufit.fix(path, "rk3588", tmp_path / "elsewhere" / "m.onnx", compiler=False)
    assert [file.name for file in result.output.parent.iterdir()] == ["m.onnx"]
    assert_same(path, result.output)


def test_a_model_too_large_for_one_file_gets_external_data(fix, monkeypatch):
    monkeypatch.setattr("npufit.graph.io._MOST_BYTES_IN_ONE_FILE", 100)
    path, result = fix(small_net())
    assert result.output.with_suffix(".onnx.data").stat().st_size >= 8 * 27 * 4
    assert_same(path, result.output)


def test_missing_external_data_is_named(save, tmp_path):
    path = save(small_net(), save_as_external_data=True, location="w.bin", size_threshold=0)
    (tmp_path / "w.bin").unlink()
    with pytest.raises(npufit.NpufitError, match=r"w\.bin holds the model's weights"):
        load_model(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (small_net().SerializeToString()[:200], "incomplete"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html></html>", "web page"),
    ],
)
def test_what_is_no_model(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(npufit.NpufitError, match=cause):
        load_model(tmp_path / "m.onnx")


def test_unsorted_nodes_and_weights_listed_as_inputs(fix):
    model = small_net()
    model.graph.node.reverse()
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, (8, 3, 3, 3)))
    path, result = fix(model)
    assert operators(result.output) == ["Conv", "Relu"]
    assert list(normal_inputs(result.output)) == ["x"]
    assert_same(path, result.output)


def test_findings_use_the_files_names_even_where_they_repeat_or_lack(save):
    body = "[same] a = Atan(x) [same] b = Atan(a) y = Atan(b)"
    found = npufit.check(save(make("(float[1,4,4,4] x) => (float[1,4,4,4] y)", body)), "rk3588")
    assert [finding.nodes for finding in found.findings] == [("same",), ("same",), ("y",)]


def test_a_symbolic_batch_becomes_one_with_a_notice(fix):
    _, result = fix(small_net("batch"))
    assert normal_inputs(result.output)["x"].shape == (1, 3, 8, 8)
    assert onnx.load(result.output).graph.output[0].type.tensor_type.shape.dim[0].dim_value == 1
    assert any("symbolic batch" in notice for notice in result.notices)


def sequences():
    return make("(float[n,s] a, float[n,s] b) => (float[n,s] y)", "y = Add(a, b)")


def test_a_pinned_size_holds_for_every_input_with_its_symbol(fix):
    _, result = fix(sequences(), shapes={"a": [2, 7]})
    assert normal_inputs(result.output)["b"].shape == (2, 7)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [(None, "--shape a=1,N"), ({"c": [1]}, "no input 'c'"), ({"a": [1, 2, 3]}, "cannot be")],
)
def test_sizes_that_are_not_pinned_right(fix, shapes, message):
    with pytest.raises(npufit.NpufitError, match=message):
        fix(sequences(), shapes=shapes)


def test_outputs_ends_the_model(fix):
    _, result = fix(small_net(), outputs=["features"])
    assert operators(result.output) == ["Conv"]
    assert [output.name for output in result.comparisons[0].outputs] == ["features"]
    with pytest.raises(npufit.NpufitError, match=r"'conv' is a node\. Name its tensor: features"):
        fix(small_net(), outputs=["conv"])


def test_an_answer_of_nothing_but_nan_proves_nothing(fix):
    model = make("(float[4] x) => (float[4] y)", "y = Sqrt(x)")
    assert fix(model)[1].comparisons[0].agrees  # the seeded samples turn positive
    with pytest.raises(npufit.NpufitError, match="all NaN"):
        fix(model, inputs={"x": -np.ones(4)})


@pytest.mark.parametrize("values", [[-1, 0, -1, -1], [0, 0, 0, 0]])
def test_nor_does_one_with_infinities(fix, values):
    with pytest.raises(npufit.NpufitError, match="all NaN or infinite"):
        fix(make("(float[4] x) => (float[4] y)", "y = Log(x)"), inputs={"x": values})


def test_infinities_beside_numbers_are_counted_in_a_notice(fix):
    model = make("(float[4] x) => (float[4] y, float[4] z)", "y = Log(x) z = Exp(x)")
    result = fix(model, inputs={"x": np.zeros(4)})[1]
    assert result.comparisons[0].agrees
    assert "4 of the original's 4 values of 'y' are NaN or infinite" in str(result.notices)


def test_a_size_of_minus_one_is_symbolic(fix):
    model = small_net()
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = -1
    path, result = fix(model, shapes={"x": (2, 3, 8, 8)})
    assert normal_inputs(result.output)["x"].shape == (2, 3, 8, 8)
    assert_same(path, result.output)
