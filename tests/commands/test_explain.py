import re
from pathlib import Path

import pytest

import npufit
from npufit.transforms.rewrites.rule import rule


def test_a_code_in_any_letter_case(cli):
    outcome = cli("explain", "nf511")
    assert (outcome.status, outcome.err) == (0, "")
    assert outcome.out.splitlines() == [
        "NF511  exact rule  Min: takes the Max of the negated values",
        "",
        "min(a, b) = -max(-a, -b).",
    ]


def test_an_unknown_code_is_a_mistake(cli):
    outcome = cli("explain", "NF999")
    assert outcome.status == 2
    assert "`npufit explain` lists them" in outcome.err


def test_every_code_in_the_source_is_explained():
    source = "".join(path.read_text() for path in Path(npufit.__file__).parent.rglob("*.py"))
    used = {*re.findall(r'"(NF\d{3})"', source)}
    assert used == {code.code for code in npufit.explain().codes if code.summary and code.text}


@pytest.mark.parametrize("taken", ["NF001", "NF112", "NF146", "NF150", "NF511", "NF700", "NF704"])
def test_a_code_that_is_taken_is_refused(taken):
    before = npufit.explain(taken)
    with pytest.raises(ValueError, match=f"the code {taken} is taken"):
        rule(taken, "Relu", "does nothing")(lambda new: new)
    assert npufit.explain(taken) == before
