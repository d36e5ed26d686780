"""The judge of `benchmarks/random_graphs.py` tells a fault from rounding."""

import numpy as np
import onnx

from graphs import of, uniform_inputs
from plain_judge import Judge, edge_samples, ordinary, runner
from risky_graphs import risky_graph


def test_an_epsilon_that_vanishes_is_a_fault():
    body = "a = Abs(x) b = Add(a, small) y = Log(b)"
    model, lost = (of(body, (4, 8), small=small) for small in (1e-10, 6e-8))
    judge, silence = Judge(model, uniform_inputs(model), 11, 2e-2), {"x": np.zeros((4, 8), "f")}
    assert judge.fault(silence, judge.original(silence)) is None
    assert "off by 6.4" in judge.fault(silence, runner(lost)(silence))


def test_rounding_in_an_ill_conditioned_graph_is_none():
    model = of("a = Mul(x, large) y = Sin(a)", (4, 8), large=3000.0)
    sample = uniform_inputs(model)
    got = runner(model)({"x": sample["x"].astype(np.float16).astype(np.float32)})
    assert Judge(model, sample, 11, 2e-2).fault(sample, got) is None
    assert Judge(model, sample, 21, 2e-2).fault(sample, got)


def test_the_graphs_are_valid_and_meet_each_kind_of_edge():
    edges = set()
    for seed in range(40):
        drawn = risky_graph(seed, with_state=seed % 2)
        onnx.checker.check_model(drawn.model, full_check=True)
        assert bool(drawn.state) == seed % 2
        usual = ordinary(drawn.inputs, np.random.default_rng(seed))
        edges |= dict(edge_samples(drawn.inputs, usual)).keys()
    assert edges >= {"silence", "a mask of 0 and 255", "negative indices", "negative numbers"}
