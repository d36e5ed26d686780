"""A CSV of labels, as a program or a spreadsheet writes it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from npufit.errors import NpufitError
from npufit.reference.labels.examples import Example
from npufit.reference.labels.matching import Label, row_counts
from npufit.reference.labels.paths import has_suffix, stem_of, text_of

_DELIMITERS, _NO_DELIMITER = "\t;,", "\x1f"
_TITLE = re.compile(r"(label|class|category|target|text|tokens?|truth|transcript)(s|es|[ _]?id)?")
_NUMBERS = re.compile(r"[-\d\s.]+")
_MOST_HEADING_LINES = 20
# The cells of each line, by its number.
Lines = dict[int, list[str]]


def read_table(path: Path, examples: Sequence[Example]) -> list[Label]:
    """Each label is the text of its cell."""
    stems = {stem_of(example.file) for example in examples if example.file}
    rows = _rows(path, stems, row_counts(examples))
    names = _name_column(rows, stems) if len(rows[0]) > 1 else None
    others = [place for place in range(len(rows[0])) if place != names]
    titled = [place for place in others if _TITLE.fullmatch(rows[0][place].strip().lower())]
    if not titled and len(others) > (1 if names is not None else 2):
        raise NpufitError(
            f"{path} has {len(rows[0])} columns, and nothing says which holds the labels. Start "
            'it with a line of titles, and call that column "label".'
        )
    column = titled[0] if titled else others[-1]
    first = rows[0][column]
    if names is not None:
        name = rows[0][names]
        header = not (has_suffix(name) or stem_of(name) in stems or _NUMBERS.fullmatch(first))
    else:
        counts = row_counts(examples)
        spare = len(rows) - 1 in counts and not _NUMBERS.fullmatch(first)
        words_over_numbers = [not _NUMBERS.fullmatch(row[column]) for row in rows]
        alone = len(rows) > 1 and words_over_numbers[0] and not any(words_over_numbers[1:])
        header = (len(rows) not in counts and (spare or bool(titled))) or (alone and bool(titled))
    if len(rows) == header:
        raise NpufitError(f"{path} holds titles and no labels. Add a line for each sample.")
    return [
        Label("" if names is None else row[names].strip(), row[column]) for row in rows[header:]
    ]


def _name_column(rows: Sequence[list[str]], stems: set[str]) -> int | None:
    def fitness(place: int) -> tuple[int, int]:
        cells = {row[place] for row in rows}
        return len(stems.intersection(map(stem_of, cells))), sum(map(has_suffix, cells))

    best = max(range(len(rows[0])), key=fitness)
    return best if any(fitness(best)) else None


def _rows(path: Path, stems: set[str], counts: Sequence[int]) -> list[list[str]]:
    """All of one length, without the empty lines and columns that a spreadsheet leaves."""
    text, delimiters = text_of(path), _DELIMITERS
    if declared := re.match(r"sep=(.)\n", text):
        text, delimiters = text[declared.end() - 1 :], declared[1]
    text = _without_heading(text, stems, counts)
    rows = list(_split(path, text, delimiters).values())
    if not rows:
        raise NpufitError(
            f"{path} is empty. Write a line for each sample: its file, and its label."
        )
    columns = [column for column in zip(*rows, strict=True) if any(map(str.strip, column))]
    return [list(row) for row in zip(*columns, strict=True)]


def _without_heading(text: str, stems: set[str], counts: Sequence[int]) -> str:
    """What stands above the table becomes empty lines, so that the others keep their numbers."""
    lines = text.split("\n")
    filled = {number: cells for number, line in enumerate(lines) if (cells := _filled(line))}
    start = [*filled, 0][_first_row([*filled.values()], stems, counts)]
    return "\n" * start + "\n".join(lines[start:])


def _filled(line: str) -> list[str]:
    cells = (cell.strip(' "\r') for cell in re.split(f"[{_DELIMITERS}]", line))
    return [*filter(None, cells)]


def _first_row(rows: Sequence[list[str]], stems: set[str], counts: Sequence[int]) -> int:
    """The columns' titles, or else the first label."""
    top = rows[:_MOST_HEADING_LINES]
    titled = [n for n, row in enumerate(top) if any(_TITLE.fullmatch(cell.lower()) for cell in row)]
    for first, row in enumerate(top):
        is_file = any(has_suffix(cell) or has_suffix(cell.partition(" ")[0]) for cell in row)
        if is_file or stems.intersection(map(stem_of, row)):
            if above := [n for n in titled if n < first and len(rows[n]) > 1]:
                return above[-1]
            # A name without a suffix may be that of a missing sample.
            start = max(first - 1, 0) if is_file else 0
            return next((n for n in range(start, first) if len(rows[n]) >= len(row) > 1), first)
    if len(rows) in counts:  # the labels of a stacked array
        return 0
    numbers = [n for n, row in enumerate(top) if all(map(_NUMBERS.fullmatch, row))][:1]
    fitting = [n for n in titled if len(rows) - n - 1 in counts]
    return next(iter(fitting + [n for n in numbers if len(rows) - n in counts]), 0)


def _split(path: Path, text: str, delimiters: str) -> Lines:
    tables = [_lines(text, delimiter) for delimiter in delimiters]
    for lines in tables:
        if len(widths := set(map(len, lines.values()))) == 1 and widths != {1}:
            return lines
    for lines in filter(None, tables):
        width = Counter(map(len, lines.values())).most_common(1)[0][0]
        if width > 1 and any(has_suffix(cell) for cells in lines.values() for cell in cells):
            number = next(number for number, cells in lines.items() if len(cells) != width)
            raise NpufitError(
                f"line {number} of {path} has {len(lines[number])} cells, and most have {width}. "
                "Correct it, and put quotes around a text that holds a comma or a semicolon."
            )
    lines = _lines(text, _NO_DELIMITER)
    spaced = {number: cells[0].split(maxsplit=1) for number, cells in lines.items()}
    # As in ImageNet's lists: the file, a space, the label.
    if all(len(cells) == 2 and has_suffix(cells[0]) for cells in spaced.values()):
        return spaced
    return {number: cells[:1] for number, cells in lines.items()}


def _lines(text: str, delimiter: str) -> Lines:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        lines = dict(enumerate(reader, start=1))
    except csv.Error:  # the quotes belong to the text, as in PaddleOCR's lists
        lines = {n: line.split(delimiter) for n, line in enumerate(text.split("\n"), start=1)}
    return {number: cells for number, cells in lines.items() if any(map(str.strip, cells))}
