"""Measures the shipped NPU profiles again, each after the one that it inherits from.

    python benchmarks/reprobe.py [TOOLKIT ...]

It needs each toolkit installed, and takes about a minute for each Rockchip profile on two cores.
"""

import sys

import npufit
from npufit.profiles.load import read_toml, shipped_folders


def depth(path):
    parent = read_toml(path).get("inherits")
    return 1 + depth(path.parent / parent) if parent else 0


paths = [path for folder in shipped_folders().values() for path in folder.glob("*-*.toml")]
for path in sorted(paths, key=lambda path: (depth(path), path)):
    if path.stem.partition("-")[2] in sys.argv[1:] or not sys.argv[1:]:
        fresh = path.with_suffix(".new")
        result = npufit.probe(path, fresh, toolkit=read_toml(path)["toolkit"])
        fresh.replace(path)
        print(f"{path.parent.name}/{path.name}: {len(result.changed)} differ", flush=True)
