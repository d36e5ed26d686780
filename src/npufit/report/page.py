"""A build's report as one HTML file that works offline."""

import io
from pathlib import Path

from rich.console import Console

from npufit.report.text import lines, outcome
from npufit.results import BuildResult

_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<title>npufit report</title>
<style>
{stylesheet}
body {{ color: {foreground}; background: {background}; margin: 2rem auto; max-width: 70rem; }}
pre {{ font: 14px/1.5 ui-monospace, monospace; white-space: pre-wrap; padding: 0 1rem; }}
</style>
</head>
<body><pre>{code}</pre></body>
</html>
"""


def write_page(path: Path, result: BuildResult) -> None:
    console = Console(record=True, file=io.StringIO(), soft_wrap=True)
    for line in (outcome(result), "", *list(lines(result))[:-1]):
        console.print(line)
    path.write_text(console.export_html(code_format=_PAGE), encoding="utf-8", errors="replace")
