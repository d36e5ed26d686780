"""Advice follows from typed causes, not from the words of a message."""

import numpy as np
import pytest

import npufit
from npufit.backends.findings import failed
from npufit.backends.worker import WorkerDied, WorkerError
from npufit.building.compiler.judge import difference
from npufit.report.as_json import to_json
from npufit.report.text import target_lines
from npufit.results import AllTargetsResult, CheckResult, Comparison
from npufit.tensors.compare import Answer
from npufit.verdict.floor import KnownFloor
from npufit.verdict.judge import Criteria, judge

from graphs import of


def test_only_exact_fixes_count_as_those_of_fix(save):
    model = of("a = Min(x, z) y = Atan(a)", (1, 16, 8, 8), (1, 16, 8, 8), opset=20)
    result = npufit.check(save(model), "rk3588")
    assert [finding.fixed_by for finding in result.findings] == ["fix", "fix", "fix --approximate"]
    (row,) = target_lines(AllTargetsResult(False, "all", False, (), None, (), (), (result,)))
    assert "`npufit fix` can fix 2 of them" in row.plain


@pytest.mark.parametrize(("got", "resized"), [(np.ones(3), True), (np.full(4, np.nan), False)])
def test_only_another_shape_gets_the_advice_for_sizes(got, resized):
    criteria = Criteria([Answer({"y": np.ones(4)})], {}, KnownFloor("fp32", [[{}]]), "fp32", 1e-3)
    outputs = tuple(judge(criteria, [{"y": got}]))
    finding = difference(Comparison(False, "built", "simulator", 1e-3, 1, outputs))
    assert ("a size depends on the data" in finding.fix) == resized


def stopped(words, actor="compiler"):
    return failed(WorkerError(words, "ValueError"), actor, words, [], "toolkit 1.0, fp16")


def test_a_symptom_is_the_same_for_other_names_and_numbers_alone():
    first = stopped("'conv_3' has 8192 channels at 0x7f2a").symptom
    assert first == stopped("'head' has 64 channels at 0xc0de").symptom
    crash = failed(WorkerDied("crashed with SIGSEGV"), "compiler", "", [], "toolkit 1.0, fp16")
    others = [stopped("'conv_3' has no bias"), stopped("'a' has 1 channels at 0x0", "simulator")]
    assert first not in [finding.symptom for finding in (*others, crash)]


def test_a_symptom_is_no_json_key():
    text = to_json(CheckResult(False, "chip", True, (stopped("no kernel"),), None, (), ()))
    assert ("no kernel" in text, "symptom" in text) == (True, False)
