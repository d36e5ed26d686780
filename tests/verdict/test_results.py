"""A detector is judged by the result that its tail gives."""

import numpy as np
import onnx
import pytest
from PIL import Image

import npufit

import detectors as d


@pytest.fixture
def verdict(save, tmp_path):
    """Of a copy of the model in which `change` makes another value of one output."""
    for seed in range(4):
        Image.fromarray(d.picture(seed)).save(tmp_path / f"{seed}.png")

    def verdict(model, output, change, precision, **options):
        net, changed = d.Net(), onnx.ModelProto.FromString(model.SerializeToString())
        end = next(node for node in changed.graph.node if node.output[0] == output)
        end.output[0] = "before"
        net.weights, net.nodes = [*changed.graph.initializer], [*changed.graph.node]
        last = onnx.helper.make_node("Identity", [change(net, "before")], [output], "changed")
        changed.graph.node.extend([*net.nodes[len(changed.graph.node) :], last])
        changed.graph.initializer.extend(net.weights[len(changed.graph.initializer) :])
        options |= {"inputs": sorted(tmp_path.glob("*.png")), "std": 255, "precision": precision}
        return npufit.diff(save(model), save(changed), **options).comparisons[-1]

    return verdict


def other_class(low, high):
    """In the rows whose score lies between these."""

    def change(net, rows):
        scores, classes = net.part(rows, 4, 5, 2), net.part(rows, 5, 6, 2)
        inside = net.op("And", net.op("Greater", scores, low), net.op("Less", scores, high))
        wrong = net.op("Mod", net.op("Add", classes, 1.0), 3.0, fmod=1)
        return net.op(
            "Concat", net.part(rows, 0, 5, 2), net.op("Where", inside, wrong, classes), axis=2
        )

    return change


@pytest.mark.parametrize(
    ("low", "high", "agrees"), [(0.0, 0.01, True), (0.1, 0.3, False), (0.6, 1.0, False)]
)
def test_a_class_number_counts_only_where_its_score_may_be_a_result(verdict, low, high, agrees):
    assert verdict(d.with_class_numbers()[0], "y0", other_class(low, high), "fp16").agrees == agrees


def test_anchor_scores_are_no_classes_and_moved_keypoints_fail(verdict):
    model, moved = d.mediapipe()[0], np.array([0, 0, 0, 0, 3, 3, 3, 3])
    same = verdict(model, "y1", lambda net, y: net.op("Add", y, 1e-3), "int8")
    assert (same.agrees, {output.task for output in same.outputs}) == (True, {"detections"})
    other = verdict(model, "y0", lambda net, y: net.op("Add", y, moved), "int8")
    assert "move of the keypoints" in other.outputs[0].reason


def test_changed_masks_fail_though_each_box_stays(verdict):
    other = verdict(d.yolov8("masks")[0], "y1", lambda net, y: net.op("Neg", y), "int8")
    assert "overlap lost by the masks" in other.outputs[1].reason


def test_the_users_threshold_decides_what_is_lost(verdict):
    def weaker(net, rows):  # only scores under 0.5 fall
        return net.op("Where", net.op("Less", rows, 0.0), net.op("Sub", rows, 3.0), rows)

    def changed(threshold):
        result = verdict(d.mediapipe()[0], "y1", weaker, "int8", threshold=threshold)
        return "share of detections changed" in (result.outputs[1].reason or "")

    assert (changed(0.2), changed(0.6)) == (True, False)


@pytest.mark.parametrize(("floor", "agrees"), [(-100.0, True), (-4.0, False)])
def test_int8_may_cut_off_a_hopeless_logit_but_not_lift_it(verdict, floor, agrees):
    net, counts = d.Net(), (2, 6, 1)
    regressors = net.op("Add", net.by_anchor(counts, 8), np.array([0, 0, 20, 20, 0, 0, 0, 0]))
    hopeless = np.where(np.arange(342) % 19, 0, -2000).reshape(-1, 1)
    model = net.model(regressors, net.op("Add", net.by_anchor(counts, 1, -2), hopeless))
    result = verdict(model, "y1", lambda net, y: net.op("Max", y, floor), "int8")
    assert result.agrees == agrees
