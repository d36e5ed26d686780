"""What outputs mean, and how much of that may be lost."""

from dataclasses import replace

import numpy as np
import pytest

import npufit
from npufit.job.job import Job
from npufit.options import Options
from npufit.runtime.onnxruntime_executor import OnnxruntimeExecutor
from npufit.tensors.compare import Answer
from npufit.verdict.boxes import detection_losses
from npufit.verdict.floor import KnownFloor
from npufit.verdict.judge import Criteria, judge
from npufit.verdict.meaning import Meaning
from npufit.verdict.reading import Reader
from npufit.verdict.sameness import Allowance
from npufit.verdict.top_class import has_top_class

from graphs import make, normal_inputs, of

ROW, STEPS, PICTURE = (1, 32), (1, 6, 32), (1, 4, 8, 8)
BOXES = "p = Sigmoid(x) y = Mul(p, sizes)"


def tasks(path, **options):
    inputs = [normal_inputs(path, seed) for seed in range(8)]
    (comparison,) = npufit.diff(path, path, inputs=inputs, **options).comparisons
    return [output.task for output in comparison.outputs]


@pytest.mark.parametrize(
    ("body", "shape", "task"),
    [
        ("y = Softmax(x)", ROW, "classes"),
        ("y = Neg(x)", ROW, "classes"),
        ("y = Softmax(x)", STEPS, "sequence"),
        ("y = Softmax<axis = 1>(x)", PICTURE, "mask"),
        ("y = Sigmoid(x)", PICTURE, "mask"),
        ("y = LpNormalization(x)", ROW, "embedding"),
        (BOXES, (1, 20, 7), "detections"),
        ("y = Relu(x)", PICTURE, "values"),
        ("y = Add(x, units)", (1, 3), "values"),
    ],
)
def test_the_task_is_inferred(save, body, shape, task):
    weights = {"sizes": [99.0] * 4 + [1.0] * 3, "units": [0.0, 300, 9000]}
    assert tasks(save(of(body, shape, **weights))) == [task]


def test_boxes_from_0_to_1_are_known_by_the_scores_beside_them(save):
    def two_heads(bias):
        signature = "(float[1,20,4] x, float[1,20,3] z) => (float[1,20,3] a, float[1,20,4] b)"
        return save(make(signature, "a = Add(z, bias) b = Sigmoid(x)", bias=bias))

    assert tasks(two_heads([0.0, 0, 3])) == ["detections", "detections"]
    assert tasks(two_heads([0.0, 0, 0])) == ["values", "classes"]


def test_task_overrides_it_for_all_outputs_or_for_one(save, cli):
    signature = "(float[1,32] x) => (float[1,32] a, float[1,32] audio)"
    path = save(make(signature, "a = Neg(x) audio = Tanh(x)"))
    assert tasks(path) == ["classes", "signal"]
    assert tasks(path, task="values") == ["values", "values"]
    assert tasks(path, task=["a=embedding", "values"]) == ["embedding", "values"]
    assert "as keypoints" in cli("diff", path, path, "--task", "a=keypoints").out
    for wrong, words in (
        ("b=mask", "no output 'b'"),
        ("text", "one of"),
        ("detections", "no boxes"),
    ):
        outcome = cli("diff", path, path, "--task", wrong)
        assert outcome.status == 2
        assert words in outcome.err


def loses(meaning, wanted, got):
    """By the second question alone, in int8."""
    answers = [Answer({"y": array}) for array in np.asarray(wanted, np.float32)]
    criteria = Criteria(
        answers, {"y": meaning}, KnownFloor("int8"), "int8", 0.1, allowance=Allowance(1e6)
    )
    (output,) = judge(criteria, [{"y": array} for array in np.asarray(got, np.float32)])
    assert output.same_function
    return not output.agrees


def test_text_may_move_in_time_but_not_change():
    def steps(*tokens):
        return [np.eye(5)[None, list(tokens)]]

    text, read = Meaning("sequence", "probabilities", 2, ctc=True), steps(0, 1, 0, 2, 2, 0)
    assert not loses(text, read, steps(1, 1, 0, 0, 2, 0))
    assert loses(text, read, steps(0, 1, 0, 2, 3, 0))


def test_a_mask_is_held_to_its_overlap_however_small_it_is():
    wanted = np.full((1, 1, 1, 200, 200), 0.01)
    wanted[..., :10, :10] = 0.9
    fainter, shrunk = wanted * 0.8, wanted.copy()
    shrunk[..., :3, :10] = 0.01
    mask = Meaning("mask", "lone probabilities")
    assert not loses(mask, wanted, fainter)
    assert loses(mask, wanted, shrunk)


def test_a_keypoint_may_move_one_cell():
    def peak(column):
        maps = np.zeros((1, 1, 1, 16, 16))
        maps[..., 8, 7:10] = 0.9
        maps[..., 8, column] = 1
        return maps

    points = Meaning("keypoints", "maps")
    assert not loses(points, peak(8), peak(9))
    assert loses(points, peak(8), peak(14))


@pytest.mark.parametrize("task", ["classes", "embedding", "signal", "values"])
def test_noise_is_allowed_up_to_a_limit(task):
    wanted, noise = np.random.default_rng(0).standard_normal((2, 16, 1, 64))
    meaning = Meaning(task, "logits" if task == "classes" else "numbers", 1)
    assert not loses(meaning, wanted, wanted + 0.03 * noise)
    assert loses(meaning, wanted, wanted + 0.3 * noise)


def test_changed_detections_are_named_and_their_order_is_free():
    meanings = {"y": Meaning("detections", "box, score and class", 2, corners=True)}
    cat, dog, faint = [10, 10, 50, 50, 0.9, 3], [60, 5, 90, 40, 0.8, 7], [0, 0, 9, 9, 0.1, 1]

    def changes(*rows):
        wanted, got = ([{"y": np.array([row], "f")}] for row in ([cat, dog, faint], rows))
        return detection_losses(Reader.of(meanings), wanted, got, "fp16")[0].changes

    assert changes(dog, [5, 5, 30, 30, 0.2, 2], cat) is None
    assert changes(cat, faint, faint) == "sample 1 loses class 7 at (60, 5, 90, 40), score 0.80"
    assert "gains class 1" in changes(cat, dog, [0, 0, 9, 9, 0.7, 1])


@pytest.mark.parametrize(("original", "changed"), [(0.45, False), (0.2, True)])
def test_a_box_that_only_just_reaches_the_threshold_counts_if_it_came_from_far(original, changed):
    meanings = {"y": Meaning("detections", "box, score and class", 2, corners=True)}
    reader, cat = replace(Reader.of(meanings), threshold=0.5), [10, 10, 50, 50, 0.9, 3]
    low, high = ([{"y": np.float32([[cat, [60, 5, 90, 40, s, 3]]])}] for s in (original, 0.5))
    gained, lost = (detection_losses(reader, *two, "int8")[0] for two in ((low, high), (high, low)))
    assert (gained.amount, lost.amount) == (0.5 * changed, 0.5 * changed)


def test_crowded_boxes_lose_nothing_against_themselves():
    meanings = {"y": Meaning("detections", "box, score and class", 2, corners=True)}
    random = np.random.default_rng(0)
    corners = random.uniform(0, 60, (300, 2))
    rows = np.column_stack([corners, corners + 50, random.uniform(0.4, 1, 300), np.ones(300)])
    same = [{"y": np.float32(rows[None])}]
    lost = [loss.amount for loss in detection_losses(Reader.of(meanings), same, same, "fp32")]
    assert lost == pytest.approx([0, 0, 0, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("step", "boxes", "fails"),
    [(0.3, 200, True), (1 / 255, 200, False), (0.05, 200, False), (0.3, 2, False)],
)
def test_scores_in_coarse_steps_fail_though_each_detection_stays(step, boxes, fails):
    meanings = {"y": Meaning("detections", "box, score and class", 2, corners=True)}
    scores = np.linspace(0.45, 1, boxes)
    rows = np.float32([[20 * n, 0, 20 * n + 9, 9, score, 1] for n, score in enumerate(scores)])
    rounded = rows.copy()
    rounded[:, 4] = np.rint(rows[:, 4] / step) * step
    *others, last = detection_losses(
        Reader.of(meanings), [{"y": rows[None]}], [{"y": rounded[None]}], "int8"
    )
    assert ([other.amount for other in others[:2]], last.amount > last.limit) == ([0, 0], fails)


def test_a_metric_judges_in_floats_too(save, tmp_path):
    path = save(of("y = Softmax(x)", ROW))
    assert npufit.build(path, "cpu", tmp_path / "a", metric=lambda wanted, got: 0.0).ok
    result = npufit.build(path, "cpu", tmp_path / "b", metric=lambda wanted, got: 0.5)
    assert not result.ok
    assert result.comparisons[-1].outputs[0].error == 0.5


def test_a_metric_excuses_no_fault_and_must_be_a_number(save, tmp_path, monkeypatch):
    path = save(of("y = Softmax(x)", ROW))
    with pytest.raises(npufit.NpufitError, match="metric returned None"):
        npufit.build(path, "cpu", tmp_path / "a", metric=lambda *_: None)
    run = OnnxruntimeExecutor.run
    monkeypatch.setattr(OnnxruntimeExecutor, "run", lambda *given: [run(*given)[0] * 2])
    assert not npufit.build(path, "cpu", tmp_path / "b", metric=lambda *_: 0.0).ok


def test_labels_give_the_metric_before_and_after(save, cli, tmp_path):
    path = save(of("y = Softmax(x)", (1, 3)))
    other = save(of("n = Mul(x, k) y = Softmax(n)", (1, 3), k=[1.0, 1, -1]))
    np.save(tmp_path / "x.npy", np.eye(3, dtype="f")[[0, 1, 2, 2]])
    (tmp_path / "truth.csv").write_text("0\n1\n2\n0\n")
    given = ("--inputs", tmp_path / "x.npy", "--labels", tmp_path / "truth.csv")
    (metric,) = cli("build", path, "--target", "cpu", "-o", tmp_path / "b", *given, "--json").json[
        "metrics"
    ]
    assert (metric["metric"], metric["before"], metric["after"]) == ("top-1", 0.75, 0.75)
    np.save(tmp_path / "x.npy", np.eye(3, dtype="f")[[0, 1, 2, 2]] + 0.1 * np.array([0, 1, 0], "f"))
    assert "75.0% before  50.0% after" in cli("diff", path, other, *given).out


@pytest.mark.parametrize(
    ("last", "width", "ranked"), [("Tanh", 96, False), ("Tanh", 10, True), ("Identity", 96, True)]
)
def test_a_text_encoders_pooled_output_has_no_top_class(save, last, width, ranked):
    path = save(of(f"m = MatMul(x, w) y = {last}(m)", (1, 8), w=(8, width)))
    samples = [normal_inputs(path, seed) for seed in range(10)]
    options = Options().updated(inputs=samples, precision="int8")
    job = Job(path, "cpu", options)
    job.run_original()
    assert has_top_class(job.reference.meanings["y"], "int8") == ranked
