"""No name in a model, and no order of its samples, decides a result."""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import npufit

from graphs import of
from plain_judge import edge_samples, ordinary
from risky_graphs import risky_graph

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(simulator|compiled)")]
SAMPLES = 24
# Names that suggest a meaning.
WORDS = (
    *("mask", "attention_mask", "padding_mask", "pos", "position_ids", "input_ids", "length"),
    *("logits", "scores", "probs", "features", "embedding", "boxes", "image", "output"),
)


@dataclass(frozen=True)
class Variant:
    model: onnx.ModelProto
    # The new name of each tensor.
    names: dict[str, str]
    samples: list[dict]

    def renamed(self, sample):
        return {self.names[name]: array for name, array in sample.items()}


def variant(model, samples, random, words):
    """The model's inputs and outputs get the `words`, and all else a name that says nothing."""
    graph = (model := onnx.ModelProto.FromString(model.SerializeToString())).graph
    values = [*graph.input, *graph.output, *graph.initializer]
    old = [*dict.fromkeys([*(v.name for v in values), *(n for o in graph.node for n in o.output)])]
    new = [f"v{number}" for number in random.permutation(len(old))]
    names = dict(zip(old, [*words, *new], strict=False)) | {"": ""}
    for value in values:
        value.name = names[value.name]
    for node, number in zip(graph.node, random.permutation(len(graph.node)), strict=True):
        node.name = f"/{random.choice(WORDS)}/{number}" if words else f"op{number}"
        for tensors in (node.input, node.output):
            tensors[:] = [names[name] for name in tensors]
    shuffled = [samples[place] for place in random.permutation(len(samples))]
    return Variant(model, names, [{names[n]: a for n, a in given.items()} for given in shuffled])


def variants(model, samples, seed):
    random, edges = np.random.default_rng(seed), len(model.graph.input) + len(model.graph.output)
    masks = [f"mask{number}" for number in range(edges)]
    for words in ([], masks, random.permutation(WORDS).tolist()):
        yield variant(model, samples, random, words)


def structure(path):
    """What each output is computed from, as a number that no name and no node order changes."""
    graph = onnx.load(path).graph
    known = {"": 0} | {value.name: hash(("input", n)) for n, value in enumerate(graph.input)}
    for weight in graph.initializer:
        array = onnx.numpy_helper.to_array(weight)
        known[weight.name] = hash((array.dtype.str, array.shape, array.tobytes()))
    for node in graph.node:
        attributes = sorted(attribute.SerializeToString() for attribute in node.attribute)
        own = hash((node.op_type, *attributes, *(known[name] for name in node.input)))
        known |= {name: hash((own, place)) for place, name in enumerate(node.output) if name}
    return sorted(node.op_type for node in graph.node), [known[v.name] for v in graph.output]


def answer(model, sample):
    try:
        return list(model.run(sample).values())
    except npufit.NpufitError:
        return "refused"


def built(save, folder, case, probes, target, **options):
    """The parts of the bundle and its answers; or that there is none."""
    result = npufit.build(save(case.model), target, folder, inputs=case.samples, **options)
    if not result.ok:
        return "no bundle"
    with npufit.load(result.bundle) as model:
        answers = [answer(model, case.renamed(probe)) for probe in probes]
    return [structure(part) for part in sorted(result.bundle.rglob("*.onnx"))], answers


def assert_all_equal(results):
    for other in results[1:]:
        np.testing.assert_equal(other, results[0])


def risky(seed):
    """Two of the samples are edges, which a choice by order would often miss."""
    drawn, random = risky_graph(seed), np.random.default_rng(seed)
    samples = [ordinary(drawn.inputs, random) for _ in range(SAMPLES)]
    edges = dict(edge_samples(drawn.inputs, samples[0]))
    samples += [edges["padded rows"], edges["quiet"]]
    return [*variants(drawn.model, samples, seed)], [samples[0], *edges.values()]


@pytest.mark.parametrize("seed", range(12))
def test_fix_writes_the_same_graph(save, tmp_path, seed):
    target, output = ("rk3588", "sm8650", "bm1684x", "rv1106")[seed % 4], tmp_path / "fitted.onnx"
    results = []
    for case in risky(seed)[0]:
        inputs = case.samples if seed % 3 else None
        result = npufit.fix(save(case.model), target, output, inputs=inputs, compiler=False)
        results.append((result.ok, result.output and structure(result.output)))
    assert_all_equal(results)


@pytest.mark.parametrize("seed", range(20, 28))
def test_a_bundle_in_floats_gives_the_same_answers_and_refusals(save, tmp_path, seed):
    cases, probes = risky(seed)
    assert_all_equal(
        [
            built(save, tmp_path / str(number), case, probes, "rk3588", compiler=False)
            for number, case in enumerate(cases)
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_int8_chooses_the_same_bundle(save, tmp_path, seed):
    """A few loud channels make the plain int8 form lose classes, and an offset hides them."""
    random = np.random.default_rng(seed)
    loudness = np.where(np.arange(32) < 2, (1, 30)[seed % 2], 1)
    model = of(
        "a = MatMul(x, w) r = Relu(a) b = MatMul(r, v) y = Add(b, offset)",
        (1, 32),
        w=(random.standard_normal((32, 32)) * loudness / 6).astype(np.float32),
        v=(random.standard_normal((32, 10)) / loudness[:, None] / 2).astype(np.float32),
        offset=np.full(10, 80 * (seed // 2), np.float32),
    )
    samples = [{"x": x} for x in random.standard_normal((4 * SAMPLES, 1, 32), np.float32)]
    namings = ([], ["image", "logits"], ["mask", "features"], ["pos", "scores"])
    cases = [variant(model, samples[8:], random, words) for words in namings]
    assert_all_equal(
        [
            built(save, tmp_path / str(number), case, samples[:8], "cpu", precision="int8")
            for number, case in enumerate(cases)
        ]
    )
