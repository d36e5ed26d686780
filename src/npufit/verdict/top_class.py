"""How often the class with the highest score changes, and how sure that count is."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from npufit.precisions import PRECISIONS
from npufit.tensors.spec import Array
from npufit.verdict.meaning import Meaning
from npufit.verdict.pair import Pair
from npufit.verdict.reading import logits
from npufit.verdict.scale import loud_from

# The share that may change, in floats and in int8.
CHANGED_CLASSES = (0.02, 0.05)
# Two classes are a near-tie within this share of the usual lead, and these odds as a logit.
TIE, _TIED_ODDS = 0.1, 0.7
# In int8 this many near-ties may fall the other way by chance. If more do, all of them count.
_TIES_BY_CHANCE = 3
# A class's standing in the original.
_TOP, _TIED, _BEHIND = 0, 1, 2
# In deviations: either end of a 95% interval.
_SURE = 1.96


def has_top_class(meaning: Meaning, precision: str) -> bool:
    if meaning.task == "classes" and are_rivals(meaning):
        return True
    has_rows = meaning.task in ("classes", "values") and meaning.axis is not None
    return has_rows and PRECISIONS[precision].is_coarse


def are_rivals(meaning: Meaning) -> bool:
    """Whether even a narrow lead decides. Among other numbers it means little."""
    return meaning.form in ("logits", "probabilities", "choices")


def near_tie(meaning: Meaning, scores: Array) -> float:
    """`scores` are logits along the last axis."""
    live = scores[np.abs(scores) < loud_from(scores)]
    tie = TIE * float(scores.max(-1).mean() - live.mean()) * (2 if scores.shape[-1] == 2 else 1)
    return min(tie, _TIED_ODDS) if meaning.form.endswith("probabilities") else tie


def standings(pair: Pair) -> Array:
    """Of each of the original's scores."""
    meaning = pair.meaning if are_rivals(pair.meaning) else replace(pair.meaning, form="logits")
    scores = np.stack([logits(meaning, array) for array in pair.wanted])
    behind = scores.max(-1, keepdims=True) - scores
    own = np.select([behind <= 0, behind <= near_tie(meaning, scores)], [_TOP, _TIED], _BEHIND)
    return np.moveaxis(own.astype(np.uint8), -1, (meaning.axis or 0) + 1)


def _taken(pair: Pair) -> Array:
    """For each row, the standing of the class that the other model takes."""
    axis = (pair.meaning.axis or 0) + 1
    if pair.meaning.form != "choices":
        return np.take_along_axis(standings(pair), pair.got.argmax(axis, keepdims=True), axis)
    made = pair.got if pair.unsettled is None else pair.unsettled
    own = np.select([made == pair.wanted, pair.got == pair.wanted], [_TOP, _TIED], _BEHIND)
    # With an axis, they are several classes in the order of their scores.
    return own if pair.meaning.axis is None else own.take(0, axis)


def ties_by_chance(pair: Pair) -> float:
    """Up to this many changes, those at near-ties do not count."""
    return _TIES_BY_CHANCE if pair.traits.is_coarse and are_rivals(pair.meaning) else math.inf


def share_changed(pair: Pair) -> float:
    taken = _taken(pair)
    every = np.count_nonzero(taken != _TOP) > ties_by_chance(pair)
    return float(np.mean(taken != _TOP if every else taken == _BEHIND))


def kept_classes(pair: Pair) -> list[bool]:
    return [*(_taken(pair) == _TOP).ravel().tolist()]


def at_least(share: float, count: int) -> float:
    """The low end of Wilson's interval, for a share that was seen among so many."""
    width = _SURE**2 / count
    reach = math.sqrt(width * share * (1 - share) + width**2 / 4)
    return max((share + width / 2 - reach) / (1 + width), 0.0)
