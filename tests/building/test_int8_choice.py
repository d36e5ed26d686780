"""Which of two int8 builds is kept, when both are within the budget."""

from types import SimpleNamespace

import pytest

from npufit.backends.protocol import Int8Plan
from npufit.building.repairs.int8 import keeps
from npufit.building.search.plan import Plan


def trial(method, error, cost):
    """A real compiler takes minutes for the transformers that have shown these figures."""
    facts = {"agrees": True, "refusals": 0, "cpu_layers": 0, "has_compiler_times": True}
    plan, built = Plan(int8=Int8Plan(method=method)), SimpleNamespace(outputs=[])
    return SimpleNamespace(plan=plan, built=built, error=error, cost=cost, **facts)


@pytest.mark.parametrize(
    ("error", "cost", "kept"), [(0.08, 1.2, True), (0.07, 10, False), (0.03, 3, True)]
)
def test_a_far_slower_build_must_be_far_more_accurate(error, cost, kept):
    assert keeps(trial(None, 0.09, 1), trial("by effect", error, cost)) == kept
