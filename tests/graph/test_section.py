"""Some of a graph's nodes as a model of their own."""

import numpy as np
import onnx
import pytest

from npufit.graph.io import load_model, to_proto
from npufit.graph.lineage import origins
from npufit.graph.section import edges_of, extract, live_nodes

from graphs import make, normal_inputs, run
from random_graphs import random_graph


def between(path, inputs, outputs):
    model = load_model(path).model
    values = {value.name: value for node in model.graph for value in node.outputs}
    values |= {value.name: value for value in model.graph.inputs}
    return extract(model, [values[name] for name in inputs], [values[name] for name in outputs])


def run_part(part, feeds):
    return run(to_proto(part).SerializeToString(), feeds)


def test_a_part_keeps_its_lineage_its_branches_and_its_functions(save):
    model = make(
        "(float[4] x, bool up) => (float[4] y)",
        """[before] a = Add(x, unread) [twice] b = local.Double(a)
           [choice] c = If<then_branch = t() => (float[4] p) { [inner] p = Add(b, step) },
                           else_branch = e() => (float[4] q) { q = Neg(a) }>(up)
           [after] y = Relu(c)""",
        functions='<domain: "local", opset_import: ["": 19]> Double(v) => (w) { w = Add(v, v) }',
        unread=(4,),
        step=10.0,
    )
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("a", 1, [4]))
    part = between(save(model), ["a", "up"], ["c"])
    assert origins(*part.graph.all_nodes())[:3] == ("twice", "choice", "inner")
    assert (len(part.graph), [*part.graph.initializers]) == (2, ["step"])
    a = np.float32([1, -2, 3, -4])
    np.testing.assert_array_equal(run_part(part, {"a": a, "up": np.array(True)})["c"], 2 * a + 10)
    np.testing.assert_array_equal(run_part(part, {"a": a, "up": np.array(False)})["c"], -a)


def test_an_input_replaces_one_output_of_a_node_whose_other_output_is_needed(save):
    model = make("(float[4] x) => (float[2] y)", "a, b = Split<num_outputs = 2>(x) y = Sub(a, b)")
    part = between(save(onnx.shape_inference.infer_shapes(model)), ["x", "a"], ["y"])
    feeds = {"x": np.float32([1, 2, 3, 4]), "a": np.float32([100, 200])}
    np.testing.assert_array_equal(run_part(part, feeds)["y"], [97, 196])


@pytest.mark.parametrize("seed", range(8))
def test_two_parts_in_turn_compute_what_the_whole_does(save, seed):
    path = save(onnx.shape_inference.infer_shapes(random_graph(seed)))
    model, tensors = load_model(path).model, normal_inputs(path)
    wanted, nodes = run(path, tensors), live_nodes(model.graph)
    for half in (nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]):
        inputs, outputs = edges_of(model.graph, half)
        feeds = {value.name: tensors[value.name] for value in inputs}
        tensors |= run_part(extract(model, inputs, outputs), feeds)
    for name, array in wanted.items():
        np.testing.assert_allclose(tensors[name], array, rtol=1e-5, atol=1e-6)
