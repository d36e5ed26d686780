"""`npufit.load`. It imports little, as a program waits for that at each start."""

from __future__ import annotations

import warnings
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path

from npufit.backends.simulating import simulate
from npufit.errors import NpufitError
from npufit.files import StrPath
from npufit.runtime.loaded import LoadedModel, vendor_of
from npufit.runtime.manifest import read_manifest
from npufit.runtime.pool import Pool


def load(
    bundle: StrPath, *, core_mask: str | None = None, threads: int | None = None
) -> LoadedModel:
    """Opens a bundle: on the chip where there is one, else in the simulator, with a warning.

    `core_mask` picks the NPU's cores: "auto", "0", "1", "2", "0_1", "0_1_2" or "all".
    A call raises `NpufitError` for an input outside the bundle's `domain`, and for a NaN or an
    infinity that the bundle's precision makes from finite inputs.
    """
    model = LoadedModel(Path(bundle), simulate, core_mask, threads, refuses_nan=True)
    for notice in model.notices:
        warnings.warn(notice, stacklevel=2)
    return model


def load_pool(bundle: StrPath, *, workers: int | None = None, threads: int | None = None) -> Pool:
    """Opens a bundle once for each of the NPU's cores, to keep all of them busy.

    `pool.map(samples)` yields the outputs in order, and `pool.submit(sample)` gives a `Future`.
    More `workers` than cores share them in turn. Without the chip, the default is one.
    """
    if workers is not None and workers < 1:
        raise NpufitError(f"workers is {workers}. Give 1 or more, or leave it out.")
    folder = Path(bundle)
    manifest = read_manifest(folder)
    settings, masks = manifest.settings, []
    for part in manifest.parts:
        vendor = vendor_of(part)
        if vendor and vendor.on_board(settings):
            masks = [*vendor.cores(settings.chip)]
    with ExitStack() as stack:
        models = [
            stack.enter_context(LoadedModel(folder, simulate, mask, threads, refuses_nan=True))
            for mask in islice(cycle(masks or [None]), workers or len(masks) or 1)
        ]
        for notice in models[0].notices:
            warnings.warn(notice, stacklevel=2)
        stack.pop_all()
    return Pool(models)
