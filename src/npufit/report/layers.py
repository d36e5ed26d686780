"""The layers of a `diff` in the terminal: those around the first fault, or the furthest off."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from npufit.report.cells import printable, some_names, table
from npufit.report.headline import count
from npufit.results import DiffResult, Fault, Layer

_BEFORE, _AFTER, _ALL = 3, 4, 12
_AT_THE_INPUT = ("input layout", "RGB/BGR", "normalised twice", "not normalised", "other input")
_STYLES = {"agrees": "", "noise": "", "inherits": "yellow", "fault": "bold red"}


def layer_paragraphs(result: DiffResult) -> Iterator[list[Text]]:
    if result.layers:
        yield _table(result)
    yield [Text(printable(line), "dim") for line in unmatched_lines(result)]
    if result.first:
        yield first_lines(result.first)


def first_lines(fault: Fault) -> list[Text]:
    place = (printable(fault.node), "bold"), f" ({printable(fault.operator)})"
    details = [Text(f"       {printable(line)}") for line in fault_lines(fault)]
    return [Text.assemble(("first", "bold red"), "  ", *place), *details]


def fault_lines(fault: Fault) -> list[str]:
    size = "wholly" if fault.error is None else f"by {fault.error:.2g} of its range"
    lines = [f"it makes {fault.tensor!r} wrong {size}, from inputs that are right"]
    if fault.cause in _AT_THE_INPUT:
        lines = [f"{fault.tensor!r} is wrong {size}, because of the input that the model is given"]
    if len(fault.nodes) > 1:
        lines.append(f"the place is {count(len(fault.nodes), 'node')}: {some_names(fault.nodes)}")
    return lines + [f"cause: {fault.explanation}"] * bool(fault.explanation)


def unmatched_lines(result: DiffResult) -> list[str]:
    sides = (("the model", result.unmatched), (result.other, result.unmatched_other))
    return [
        f"not matched, {count(len(names), 'tensor')} of {side}: {some_names(names)}"
        for side, names in sides
        if names
    ]


def show_error(error: float | None) -> str:
    return "past measure" if error is None else f"{error:.2g}"


def _table(result: DiffResult) -> list[Text]:
    shown, which = _worth_showing(result.layers)
    rows = [
        [
            f"  {layer.node}",
            layer.operator,
            show_error(layer.error),
            show_error(layer.own_error),
            layer.status,
            "" if layer.other == layer.tensor else f"as {layer.other}",
            layer.layout or "",
        ]
        for layer in shown
    ]
    lines = table([["  node", "operator", "error", "own error", "", "", ""], *rows])
    for line, layer in zip(lines[1:], shown, strict=True):
        line.style = _STYLES[layer.status]
    return [Text(f"{count(len(result.layers), 'tensor')} matched{which}:"), *lines]


def _worth_showing(layers: Sequence[Layer]) -> tuple[Sequence[Layer], str]:
    if len(layers) <= _ALL:
        return layers, ""
    faults = [place for place, layer in enumerate(layers) if layer.status == "fault"]
    if faults:
        near = range(max(faults[0] - _BEFORE, 0), min(faults[0] + _AFTER, len(layers)))
        which = f", with {count(len(faults), 'fault')}; around the first"
        return [layers[place] for place in sorted({*near, *faults[:_AFTER]})], which
    furthest = sorted(layers, key=lambda layer: -(layer.own_error or 0))[:_AFTER]
    return [layer for layer in layers if layer in furthest], "; those with the largest own error"
