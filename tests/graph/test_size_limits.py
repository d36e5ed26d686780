"""Small files that describe huge models are refused at once."""

import resource
import subprocess
import sys

import onnx
import pytest
from onnx import helper

import npufit
from npufit.graph.size_limits import MOST_DEPTH

from graphs import make
from old_onnxruntime import IS_OLD

HUGE = [1, 25, 32768, 32768]
VECTORS = "(float[4] x) => (float[4] y)"
HUGE_TENSORS = {
    "input": make("(float[1,25,32768,32768] x) => (float y)", "y = ReduceSum<keepdims = 0>(x)"),
    "constant": make(
        VECTORS, "c = ConstantOfShape(huge) s = ReduceSum<keepdims = 0>(c) y = Add(x, s)", huge=HUGE
    ),
    "computed": make(
        "(float[1] x) => (float y)", "e = Expand(x, huge) y = ReduceSum<keepdims = 0>(e)", huge=HUGE
    ),
    "weights": make(VECTORS, "s = ReduceSum<keepdims = 0>(w) y = Add(x, s)", w=(1,)),
}
HUGE_TENSORS["weights"].graph.initializer[0].dims[:] = HUGE


def two_gigabytes():
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))


@pytest.mark.slow
@pytest.mark.parametrize("kind", HUGE_TENSORS)
def test_a_tensor_of_100_gigabytes_under_a_memory_cap(save, tmp_path, kind):
    path = save(HUGE_TENSORS[kind])
    assert path.stat().st_size < 1000
    words = [sys.executable, "-m", "npufit", "fix", path, "--target", "cpu", "-o", tmp_path / "o"]
    done = subprocess.run(words, capture_output=True, text=True, preexec_fn=two_gigabytes)
    assert done.returncode == 2
    assert "takes 100 GiB, and npufit's limit is 16 GiB" in done.stderr


def function(name, body):
    return f'<domain: "local", opset_import: ["": 19, "local": 1]> {name} (a) => (b) {{ {body} }}'


def test_functions_that_double_at_each_call(save):
    bodies = [f"m = local.f{n + 1}(a) b = local.f{n + 1}(m)" for n in range(20)] + ["b = Neg(a)"]
    functions = " ".join(function(f"f{n}", body) for n, body in enumerate(bodies))
    with pytest.raises(npufit.NpufitError, match="has 1,048,576 nodes"):
        npufit.check(save(make(VECTORS, "y = local.f0(x)", functions=functions)), "cpu")


def test_a_function_that_calls_itself(save):
    model = make(VECTORS, "y = local.f(x)", functions=function("f", "b = local.f(a)"))
    with pytest.raises(npufit.NpufitError, match="calls itself"):
        npufit.check(save(model), "cpu")


def nested(depth):
    def branch(node):
        output = helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, [4])
        return helper.make_graph([node], "branch", [], [output])

    node = helper.make_node("Neg", ["x"], ["t"])
    for level in range(depth):
        other = branch(helper.make_node("Abs", ["x"], [f"e{level}"]))
        node = helper.make_node(
            "If", ["c"], [f"t{level}"], then_branch=branch(node), else_branch=other
        )
    model = make("(float[4] x, bool c) => (float[4] y)", f"y = Neg(t{depth - 1})")
    model.graph.node.insert(0, node)
    return model


def test_subgraphs_up_to_the_limit_and_past_it(fix):
    depth = 10 if IS_OLD else MOST_DEPTH  # it takes twice as long to load each further level
    assert fix(nested(depth), "cpu")[1].comparisons[0].agrees
    with pytest.raises(npufit.NpufitError, match=f"more than {MOST_DEPTH} deep"):
        fix(nested(MOST_DEPTH + 1), "cpu")
