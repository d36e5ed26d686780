"""What a vendor gives npufit, and finding vendors through the entry point group."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from npufit import progress
from npufit.compat import cache
from npufit.errors import summary
from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Manifest, Part, Settings
from npufit.tensors.dump import Recorded
from npufit.tensors.spec import Array

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "npufit.vendors"
_OWN = "npufit.vendors."


class Vendor:
    """An entry point names an instance of this.

    Every command and every board imports its module. So that module imports NumPy at most, and
    only names what a PC needs, as "MODULE:NAME".
    """

    # A profile's `backend`, and the `engine` of its parts in a manifest.
    engine: str
    # Names its `Backend`: the compiler and the simulator.
    backend: str
    # Names a dict of `Measure`s: quantities of its own that its profiles put bounds on.
    measures: str | None = None
    # Holds CHIP/PRECISION-TOOLKIT.toml.
    profiles: Path
    # Of the files that its compiler writes, as ".ext".
    suffixes: tuple[str, ...] = ()
    # Where its layer dumps come from. Completes "Give a folder from ...".
    dump_source: str | None = None
    # For `npufit export`: holds ENGINE.c, which defines npufit_ENGINE, and ENGINE.cmake.
    c_folder: Path | None = None
    # Whether that file builds on exporting/c/onnxruntime.h.
    c_uses_onnxruntime = False
    # What else the exported program needs when it runs.
    c_notices: tuple[str, ...] = ()

    def on_board(self, settings: Settings) -> bool:
        """Whether this machine has the chip, so that `open_on_board` runs its parts."""
        return False

    def core_masks(self, chip: str) -> tuple[str, ...]:
        """The values of --core-mask that this chip takes. For an unknown chip, all of them."""
        return ()

    def cores(self, chip: str) -> Sequence[str | None]:
        """For each copy of a model that the chip can run at once, its core mask."""
        return [None]

    def has_onnxruntime(self, chip: str) -> bool:
        """If not, `npufit export` compiles the CPU's parts to plain C."""
        return True

    def systems(self, chip: str) -> tuple[str, ...]:
        """What its boards run, the usual one first. exporting/presets.py has the names."""
        return ("linux-aarch64",)

    def c_cores(self, chip: str) -> int:
        """From how many cores the exported C can choose."""
        return len(self.cores(chip))

    def c_switches(self, chip: str) -> tuple[str, ...]:
        """Each is defined in the exported C, and is true in its CMake files."""
        return ()

    def c_settings(self, settings: Settings) -> Mapping[str, str]:
        """The `settings` of its parts in C: keys and values in turn, and then a null."""
        return {}

    def chip_name(self, settings: Settings) -> str:
        """As the board's library says it."""
        return settings.chip

    def tensor_names(self, part: Part) -> list[str]:
        """What the part's file calls its inputs, and then its outputs."""
        return [
            layout.name if (layout := layouts.get(spec.name)) else spec.name
            for specs, layouts in part.sides
            for spec in specs
        ]

    def open_on_board(
        self, folder: Path, manifest: Manifest, part: Part, core_mask: str | None
    ) -> Executor:
        raise NotImplementedError(f"the vendor of {self.engine} lacks open_on_board")

    def dump_on_board(
        self, folder: Path, manifest: Manifest, part: Part, inputs: Sequence[Array]
    ) -> list[Recorded]:
        """The outputs of the part's inner layers in one run, where the runtime writes them."""
        return []

    def notices(self) -> list[str]:
        """What to tell the user who loads a bundle with one of its parts."""
        return []

    def read_dump_folder(self, folder: Path) -> list[Recorded] | None:
        """The layers, if its tools laid out this folder."""
        return None

    def read_dump_file(self, file: Path) -> Recorded | None:
        """One layer, if its tools named this file."""
        return None


@cache
def vendors() -> Mapping[str, Vendor]:
    """By engine, npufit's own first. A broken plug-in is left out, so that the others work."""
    found: dict[str, Vendor] = {}
    for point in _entry_points():
        try:
            vendor = point.load()
            _require_usable(vendor, found)
        except Exception as error:
            progress.announce(
                f"the vendor plug-in {point.name} ({point.value}) is left out: {summary(error)}. "
                "Repair or uninstall its package."
            )
        else:
            found[vendor.engine] = vendor
    return found


def compiled_suffixes() -> set[str]:
    return {suffix for vendor in vendors().values() for suffix in vendor.suffixes}


def _require_usable(vendor: object, others: Mapping[str, Vendor]) -> None:
    if not isinstance(vendor, Vendor):
        raise TypeError("it is not an instance of npufit.runtime.plugins.Vendor")
    if vendor.engine in others:
        raise ValueError(f"another vendor has the engine {vendor.engine!r}")
    if not isinstance(vendor.backend, str):
        raise TypeError('its `backend` is no name such as "package.backend:BACKEND"')
    if not isinstance(vendor.profiles, Path):
        raise TypeError("its `profiles` is no Path")


def _entry_points() -> list[EntryPoint]:
    from importlib.metadata import EntryPoint, entry_points  # slow, and a CPU bundle does without

    if sys.version_info >= (3, 10):
        points = list(entry_points(group=GROUP))
    else:
        points = list(entry_points().get(GROUP, ()))
    if not any(point.value.startswith(_OWN) for point in points):
        # npufit was copied to this machine, not installed, so it has no metadata.
        folders = pkgutil.iter_modules([str(Path(__file__).parents[1] / "vendors")])
        points += [EntryPoint(f.name, f"{_OWN}{f.name}:VENDOR", GROUP) for f in folders]
    return sorted(points, key=lambda point: (not point.value.startswith(_OWN), point.name))
