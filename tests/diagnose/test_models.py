"""`diff` of two models."""

import numpy as np
import onnx
import pytest

import npufit

from graphs import make, normal_inputs, of, small_net
from networks import in_halves, small_face_net, spoil, transformer

each_network = pytest.mark.parametrize("network", [small_face_net, transformer])


@each_network
@pytest.mark.parametrize("seed", range(4))
def test_it_names_the_spoiled_node(save, network, seed):
    path = save(model := network())
    other, node = spoil(model, feeds := normal_inputs(path), np.random.default_rng(seed))
    result = npufit.diff(path, save(other), inputs=feeds)
    assert (result.ok, result.first.node, result.first.tensor) == (False, node.name, node.output[0])
    assert [layer.node for layer in result.layers if layer.status == "fault"] == [node.name]


@each_network
def test_rounding_is_no_fault(save, network):
    result = npufit.diff(save(network()), save(in_halves(network())))
    assert (result.ok, result.first, result.precision, result.unmatched) == (True, None, "fp16", ())


def test_int8_rounding_is_no_fault(save, tmp_path):
    path = save(small_face_net())
    samples = {"x": np.random.default_rng(0).standard_normal((40, 3, 32, 32))}
    int8 = npufit.quantize(path, samples, tmp_path / "int8.onnx").output
    result = npufit.diff(path, int8, inputs={"x": samples["x"][:4]})
    assert (result.first, result.precision) == (None, "int8")
    assert len(result.layers) > 10


def test_between_fp32_models_a_small_difference_is_a_fault(save):
    models = (of("a = Relu(x) [gain] b = Mul(a, k) y = Tanh(b)", k=k) for k in (1.0, 1.005))
    result = npufit.diff(*map(save, models))
    assert (result.first.node, result.first.cause, result.precision) == ("gain", "scale", "fp32")
    assert [layer.status for layer in result.layers] == ["agrees", "fault", "inherits"]


def numbered(model):
    """As older exporters name tensors, so that one name means another tensor in each export."""
    names = {node.output[0]: str(100 + place) for place, node in enumerate(model.graph.node[:-1])}
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    del model.graph.value_info[:]
    return model


@pytest.mark.parametrize("rename", [numbered, lambda model: model])
@pytest.mark.parametrize("seed", range(4))
def test_two_exports_at_other_opsets(save, rename, seed):
    old, new = rename(transformer(11, "old")), rename(transformer(13, "new"))
    assert npufit.diff(save(old), save(new)).ok
    spoiled, node = spoil(new, feeds := normal_inputs(save(new)), np.random.default_rng(seed))
    assert npufit.diff(save(spoiled), save(old), inputs=feeds).first.node == node.name


def test_a_changed_shape(save):
    models = (of(f"a = Relu(x) [pool] y = MaxPool<kernel_shape = [{k}, {k}]>(a)") for k in (2, 3))
    first = npufit.diff(*map(save, models)).first
    assert (first.node, first.cause) == ("pool", "shape")


def test_a_wrong_transpose_is_not_taken_for_a_layout(save):
    body = "r = Relu(x) [turn] a = Transpose<perm = {}>(r) y = Conv(a, w)"
    models = (
        of(body.format(p), (1, 8, 8, 8), w=(4, 8, 1, 1)) for p in ([0, 1, 2, 3], [0, 2, 3, 1])
    )
    first = npufit.diff(*map(save, models)).first
    assert (first.node, first.cause) == ("turn", "order")


def test_subgraphs_and_sequences(save):
    body = """s = SplitToSequence<axis = 1>(x) a = ConcatFromSequence<axis = 1>(s)
        m = ReduceMax<keepdims = 0>(a) c = Greater(m, zero)
        [choice] b = If(c) <then_branch = t () => (float[1,4] p) {p = Mul(a, k)},
                            else_branch = e () => (float[1,4] q) {q = Mul(a, k)}>
        y = Tanh(b)"""
    models = (make("(float[1,4] x) => (float[1,4] y)", body, zero=0.0, k=k) for k in (1.0, 2.0))
    assert npufit.diff(*map(save, models)).first.node == "choice"


def test_no_match_is_an_error(save, cli):
    other = small_face_net()
    renamed = onnx.compose.add_prefix(of("a = Tanh(x) y = Sin(a)", (1, 3, 32, 32)), "z_")
    outcome = cli("diff", save(other), save(renamed))
    assert outcome.status == 2
    assert "nothing can be compared" in outcome.err


def test_the_command(save, cli):
    path, other = save(small_net()), small_net()
    other.graph.node[1].op_type = "Abs"
    outcome = cli("diff", path, save(other, "other.onnx"))
    assert outcome.status == 1
    assert outcome.out.splitlines()[-1] == "other.onnx first goes wrong at relu (Relu)."
    same = cli("diff", path, path, "--json")
    assert (same.status, same.json["first"], len(same.json["layers"])) == (0, None, 2)
    assert cli("diff", path).status == cli("diff", path, "missing").status == 2
    assert cli("diff", path, path, "--report", path).status == 2
