"""Advice to end a model early names tensors, and works when it is followed."""

import re
import shlex

import pytest

import npufit
from npufit.graph.ending import ends_before, with_ends
from npufit.graph.io import load_model

from graphs import make

SIGNATURE = "(float[1,8,8,8] x) => (float[1,8,8,8] kept, float[N] y)"
BODY = """
    [first] "a;b" = Conv(x, w)
    [side] kept = Relu("a;b")
    [size] sizes = Shape(kept)
    [turn] t__7 = Neg("a;b")
    [find] places = NonZero(t__7)
    turned = Transpose(places)
    [join] shaped = Reshape(t__7, sizes)
    [pick] picked = GatherND(shaped, turned)
    y = Identity(picked)
"""


@pytest.fixture
def path(save):
    return save(make(SIGNATURE, BODY, w=(8, 8, 1, 1)))


@pytest.mark.parametrize(
    ("nodes", "ends"),
    [
        (["pick"], ["shaped", "turned", "kept"]),
        (["find"], ["a;b", "kept"]),
        (["side", "turn"], ["a;b"]),
        (["first"], []),
        (["of another model"], []),
    ],
)
def test_the_ends_are_neither_sizes_nor_a_converters_own_tensors(path, nodes, ends):
    assert ends_before(load_model(path).model.graph, nodes) == ends


def test_the_way_is_left_out_where_nothing_would_remain(path):
    advice = "try this, or end the model with --outputs, or try that"
    assert with_ends(advice, load_model(path).model.graph, ["first"]) == "try this, or try that"


def test_the_printed_option_removes_the_finding(path):
    def advising(**options):
        return [f for f in npufit.check(path, "rk3588", **options).findings if f.code == "NF150"]

    (finding,) = advising()
    option, names = shlex.split(re.search("`(--outputs .*?)`", finding.fix)[1])
    assert (option, names) == ("--outputs", "a;b,kept")
    assert advising(outputs=names.split(",")) == []
