"""Which label belongs to which sample."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from npufit.errors import NpufitError
from npufit.reference.labels.examples import Example, is_stacked
from npufit.reference.labels.paths import parts_of, stem_of

# A sample's labels: one, or one for each row of its batch.
Matched = dict[Example, list[Any]]


class Label(NamedTuple):
    # Of the sample's file. Empty: it has none.
    name: str
    truth: Any


def match(
    path: Path, labels: Sequence[Label], examples: Sequence[Example], notices: list[str]
) -> Matched:
    files = {example: str(example.file.absolute()) for example in examples if example.file}
    truths: dict[str, Any] = {}
    for name, truth in labels:
        if name and files and truths.setdefault(name, truth) != truth:
            raise NpufitError(f"{path} gives {name} two different labels. Remove one.")
    names = _by_name(path, files.values(), truths)
    if not names:
        return _in_order(path, labels, examples, notices)
    matched = {example: [truths[names[file]]] for example, file in files.items() if file in names}
    notices.append(f"{len(matched):,} samples were matched with {path} by file name")
    if skipped := [example for example in examples if example not in matched]:
        first = skipped[0].file.name if skipped[0].file else "a row of a stacked array"
        notices.append(
            f"samples without a label were skipped: {len(skipped):,}, of which the first is {first}"
        )
    used = set(names.values())
    if unused := [name for name in truths if name not in used]:
        notices.append(
            f"labels without a sample were skipped: {len(unused):,}, of which the first is for "
            f"{unused[0]}"
        )
    return matched


def _by_name(path: Path, files: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """The name for each file. Those that share more folders, or the suffix, pair up first."""
    sides = [{name: (parts_of(name), stem_of(name)) for name in side} for side in (files, names)]
    deepest = max((len(parts) for parts, _ in sides[1].values()), default=0)
    pairs = {}
    for depth, suffix in product(range(deepest, 0, -1), (True, False)):
        groups: dict[tuple[str, ...], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for place, side in enumerate(sides):
            for name, (parts, stem) in side.items():
                if len(parts) >= depth:
                    key = (*parts[-depth:-1], parts[-1] if suffix else stem)
                    groups[key][place].append(name)
        for own, theirs in filter(all, groups.values()):
            if len(own) > 1 or len(theirs) > 1:
                rivals = " and ".join((own if len(own) > 1 else theirs)[:2])
                raise NpufitError(
                    f"{path}: the name {Path(own[0]).name} fits both {rivals}. Name each label "
                    "with its sample's folder too, or rename one."
                )
            pairs[own[0]] = theirs[0]
            del sides[0][own[0]], sides[1][theirs[0]]
    return pairs


def row_counts(examples: Sequence[Example]) -> tuple[int, int]:
    """How many labels in a row fit: one for each sample, or for each row of their batches."""
    return len(examples), sum(example.batch for example in examples)


def _in_order(
    path: Path, labels: Sequence[Label], examples: Sequence[Example], notices: list[str]
) -> Matched:
    file, name, counts = examples[0].file, labels[0].name, row_counts(examples)
    lone = counts == (1, 1) and file and name
    if file and (lone or not is_stacked(examples)):
        seen = f"its first label is for {name}" if name else "it has no column of their names"
        raise NpufitError(
            f"{path} names none of the samples: the first sample is {file.name}, and {seen}. "
            "Name each label as its sample's file."
        )
    if len(labels) not in counts:
        raise NpufitError(
            f"{path} holds {len(labels):,} labels, and --inputs {counts[1]:,} stacked samples. "
            "Give one label for each, in the same order."
        )
    notices.append(f"{len(labels):,} stacked samples were matched with {path} in order")
    truths, whole = (label.truth for label in labels), len(labels) == len(examples)
    return {example: list(islice(truths, 1 if whole else example.batch)) for example in examples}
