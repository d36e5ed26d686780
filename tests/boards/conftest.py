import logging
import sys

import pytest

from chips import STAND_INS, Chip


@pytest.fixture
def chip(tmp_path, monkeypatch):
    chip = Chip(tmp_path)
    monkeypatch.setenv("STAND_IN_CHIP", chip.address)
    yield chip
    chip.close()


@pytest.fixture
def install(chip, monkeypatch):
    """Makes this process a board, with a vendor's stand-in as its library."""
    for name in ("_nameToLevel", "_levelToName"):
        monkeypatch.setattr(logging, name, dict(getattr(logging, name)))

    def install(vendor):
        monkeypatch.syspath_prepend(STAND_INS)
        monkeypatch.syspath_prepend(STAND_INS / vendor)

    yield install
    for name in ("acl", "rknnlite", "rknnlite.api"):
        sys.modules.pop(name, None)
