"""Each page in docs/situations, run as a reader would, with the output that it shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NEEDS = {"rockchip": "rknn", "tensorflow": "rknn", "horizon": "horizon"}
PAGES = [
    pytest.param(page, id=page.stem, marks=getattr(pytest.mark, NEEDS.get(page.stem, "slow")))
    for page in sorted(ROOT.glob("docs/situations/*.md"))
]


@pytest.mark.parametrize("page", PAGES)
def test_a_page(page, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = {"cwd": tmp_path, "env": os.environ | {"PATH": path, "EXAMPLES": f"{ROOT}/examples"}}
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
    assert {kind for kind, _ in blocks} == {"sh", ""}
    for kind, text in blocks:
        if kind == "sh":
            said = ""
            for command in text.splitlines():
                done = subprocess.run(command, shell=True, capture_output=True, **settings)
                said += (done.stdout + done.stderr).decode()
                assert done.returncode == int(command.partition("# exits")[2] or 0), said
        for line in () if kind else text.splitlines():
            assert re.search(".*".join(map(re.escape, line.split(" ..."))), said), (line, said)
