"""Writes rules.md, limits.md and python.md from the code and the shipped profiles.

python docs/generate.py
"""

import dataclasses
import inspect
import textwrap
from collections import defaultdict
from pathlib import Path

import npufit
from npufit.profiles.assess import show, show_bound
from npufit.profiles.load import load_profile, shipped_folders
from npufit.profiles.measures import MEASURES
from npufit.profiles.patterns import PATTERNS

PACKAGE = Path(npufit.__file__).parent
NOTE = "`python docs/generate.py` writes this page."


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def rules_page():
    def section(title, kind, header):
        codes = [code for code in npufit.explain().codes if code.kind == kind]
        return f"## {title}\n\n" + table(header, [[c.code, c.summary, c.text] for c in codes])

    return [
        "# Rules and findings",
        f"`npufit explain CODE` prints the same. {NOTE}",
        section("Exact rules", "exact rule", ["Code", "Does", "How"]),
        section("Rules that need `--approximate`", "approximate rule", ["Code", "Does", "How"]),
        section("Findings", "finding", ["Code", "Means", "What to do"]),
    ]


def condition(limit):
    clauses = [
        f"{MEASURES[name].label} is {' or '.join(map(show, values))}"
        for name, values in limit.when.items()
    ]
    if limit.operators:
        clauses.append(f"it is a {' or '.join(limit.operators)}")
    if limit.pattern:
        clauses.append(PATTERNS[limit.pattern].summary)
    if limit.measure:
        clauses.append(f"{MEASURES[limit.measure].label} breaks its bound ({show_bound(limit)})")
    return ", and ".join(clauses)


def limits_page():
    # A plug-in that is installed here is no part of npufit's docs.
    folders = [folder for folder in shipped_folders().values() if folder.is_relative_to(PACKAGE)]
    shipped = [load_profile(path) for folder in folders for path in sorted(folder.glob("*-*.toml"))]
    profiles = [p for p in shipped if p.evidence == "measured"]
    by_column = defaultdict(list)
    for profile in profiles:
        by_column[f"{profile.name} {profile.precision}"].append(profile)

    def placement(operator, toolkits):
        runs = {toolkit.toolkit: toolkit.operators.get(operator, "unknown") for toolkit in toolkits}
        if len({*runs.values()}) == 1:
            return runs[toolkits[0].toolkit]
        return ", ".join(f"{verdict} in {toolkit}" for toolkit, verdict in runs.items())

    def holders(operator, limit):
        names = []
        for column, toolkits in by_column.items():
            own = [t.toolkit for t in toolkits if limit in t.limits.get(operator, ())]
            names += [column] if len(own) == len(toolkits) else [f"{column} ({v})" for v in own]
        return "all" if names == [*by_column] else ", ".join(names)

    operators = sorted({name for p in profiles for name in p.operators} - {"Boundary"})
    placements = [[name, *(placement(name, p) for p in by_column.values())] for name in operators]
    limits = {
        (name, condition(limit), limit.verdict, limit.evidence): limit
        for measured in profiles
        for name, own in measured.limits.items()
        for limit in own
    }
    return [
        "# Limits",
        "What the shipped [profiles](profiles.md) hold, for each toolkit version unless a cell "
        f"names one. All of it is from the compiler and its simulator, none from a board. "
        f"[Ascend](ascend.md) has a page of its own. {NOTE}",
        "## Where each operator runs",
        table(["Operator", *by_column], placements),
        "## Exceptions",
        "`Any` and `Boundary` stand for every operator.",
        table(
            ["Operator", "Where", "Verdict", "Evidence", "Profiles"],
            [[*key, holders(key[0], limits[key])] for key in sorted(limits)],
        ),
    ]


def entry(name):
    function = getattr(npufit, name)
    signature = inspect.signature(function)
    plain = [param.replace(annotation=param.empty) for param in signature.parameters.values()]
    call = f"npufit.{name}{inspect.Signature(plain)}"
    result = signature.return_annotation
    fields = dataclasses.fields(result) if dataclasses.is_dataclass(result) else ()
    return [
        f"## {name}",
        f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```",
        inspect.getdoc(function),
        *[f"Its result has {', '.join(f'`{field.name}`' for field in fields)}."] * bool(fields),
    ]


def python_page():
    functions = [name for name in npufit.__all__ if inspect.isfunction(getattr(npufit, name))]
    return [
        "# Python",
        "These functions and `NpufitError` are the whole public interface. They print nothing. "
        "Where a command exits with 2, its function raises `npufit.NpufitError`. Progress goes to "
        "the logger `npufit`. [Commands](commands.md) explains the keywords, and its "
        f"[JSON keys](commands.md#json) are the fields of the results. {NOTE}",
        *(paragraph for name in functions for paragraph in entry(name)),
    ]


def pages():
    paragraphs = {"rules.md": rules_page(), "limits.md": limits_page(), "python.md": python_page()}
    return {name: "\n\n".join(paragraph) + "\n" for name, paragraph in paragraphs.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
