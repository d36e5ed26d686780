"""Measures shipped NPU profiles again, each after the one that it inherits from.

    python benchmarks/reprobe.py [--screen all|plain] [TARGET|TOOLKIT|TARGET/PRECISION ...]

It needs each toolkit installed. A whole probe takes minutes for each profile. With --screen, only
the operators that screen.py finds at fault are probed, and those that the profile already lists.
"""

import argparse

from screen import screen

import npufit
from npufit.job.target import choose_target
from npufit.options import TargetOptions
from npufit.profiles.load import load_profile, read_toml, shipped_folders
from npufit.profiles.schema import BOUNDARY


def depth(path):
    parent = read_toml(path).get("inherits")
    return 1 + depth(path.parent / parent) if parent else 0


def names(path):
    precision, _, toolkit = path.stem.partition("-")
    return {path.parent.name, toolkit, f"{path.parent.name}/{precision}"}


def reprobe(path, how=None):
    own, operators, notes = read_toml(path), None, []
    if how:
        target = choose_target(path, TargetOptions(toolkit=own["toolkit"]))
        cases, operators = screen(target, plain_only=how == "plain")
        operators = sorted({*operators, *own.get("operators", ())} - {BOUNDARY})
        notes = [f"Screened with {cases} cases (reprobe.py --screen {how})."]
        notes.append(f"Probed: {', '.join(operators) or 'no operator'}. The rest is inherited.")
    text, changed = path.read_text(encoding="utf-8"), ()
    if operators != []:
        fresh = path.with_suffix(".new")
        changed = npufit.probe(path, fresh, toolkit=own["toolkit"], operators=operators).changed
        text = fresh.read_text(encoding="utf-8")
        fresh.unlink()
    lines = [line for line in text.splitlines() if not line.startswith(("# Screened", "# Probed"))]
    start = next(place for place, line in enumerate(lines) if not line.startswith("#"))
    lines[start:start] = [f"# {note}" for note in notes]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(f"{path.parent.name}/{path.name}: {', '.join(changed) or 'none'} differ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--screen", choices=["all", "plain"])
    parser.add_argument("wanted", nargs="*")
    options = parser.parse_args()
    paths = [path for folder in shipped_folders().values() for path in folder.glob("*-*.toml")]
    for path in sorted(paths, key=lambda path: (depth(path), path)):
        wanted = names(path) & {*options.wanted} or not options.wanted
        if wanted and load_profile(path).evidence == "measured":
            reprobe(path, options.screen)
