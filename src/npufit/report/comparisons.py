"""Comparisons with the original, and the task's metrics, as lines of styled text."""

from collections.abc import Sequence

from rich.text import Text

from npufit.report.cells import printable, table
from npufit.report.headline import count, in_engine
from npufit.results import Comparison, OutputComparison, TaskMetric


def comparison_lines(comparison: Comparison, most: int | None = None) -> list[Text]:
    """Of more than `most` outputs, it shows the worst."""
    outputs = [*comparison.outputs]
    if most and outputs[most:]:
        outputs = sorted(outputs, key=lambda output: (output.agrees, -(output.error or 0)))[:most]
    shipped = comparison.ran == "binary" and comparison.subject == "built"
    samples = count(comparison.samples, "step" if comparison.streamed else "sample")
    samples += ", each side on its own state" * comparison.streamed
    if comparison.screened:
        samples += f", and {comparison.screened:,} that it was calibrated on"
    entry = f"for {printable(comparison.entry)}, " if comparison.entry else ""
    title = (
        f"{entry}the {comparison.subject} model{' as it ships' * shipped} against the original, "
        f"{in_engine(comparison.engine)} ({samples}):"
    )
    lines = [Text(title)]
    rows = table([_cells(output, comparison) for output in outputs])
    for row, output in zip(rows, outputs, strict=True):
        row.style = "" if output.agrees else "red"
        lines += [row, Text(f"    {printable(output.reason)}", "red")] if output.reason else [row]
    rest = len(comparison.outputs) - len(outputs)
    return lines + [Text(f"  and {count(rest, 'other output')}, no worse", "dim")] * bool(rest)


def _cells(output: OutputComparison, comparison: Comparison) -> list[str]:
    lost = output.measure and output.agrees and comparison.subject != "fitted"
    # The place of the plain error would only distract from the verdict's own.
    tells = not output.task or (output.agrees and not output.error)
    return [
        f"  {output.name}",
        "agrees" if output.agrees else "DIFFERS",
        f"as {output.task}" if output.task else "",
        "" if output.error is None else f"error {output.error:.2g}",
        _top1(output),
        f"{output.measure}: {output.loss:.2g} (limit {output.limit:.2g})" if lost else "",
        output.detail if output.detail and tells else "",
    ]


def _top1(output: OutputComparison) -> str:
    if output.top1_samples is None:
        return ""
    return (
        f"top-1 agrees in {output.top1_agreement:.0%} of {output.top1_samples:,} "
        f"(95% sure: at least {output.top1_at_least:.0%})"
    )


def metric_lines(metrics: Sequence[TaskMetric]) -> list[Text]:
    rows = [
        [
            f"  {metric.output}",
            metric.metric,
            f"{metric.before:.1%} before",
            f"{metric.after:.1%} after",
            f"on {count(metric.samples, 'sample')}",
        ]
        for metric in metrics
    ]
    return [Text("against the labels:"), *table(rows)] if rows else []
