"""`manifest.json`. docs/bundle.md describes each key."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Optional

import numpy as np

from npufit.bounds import Bounds
from npufit.compat import is_within
from npufit.errors import NpufitError, summary
from npufit.files import sha256
from npufit.precisions import PRECISIONS, Precision
from npufit.runtime.cache import Cache
from npufit.runtime.constants import Constant
from npufit.runtime.noise import NoiseInput
from npufit.runtime.padding import Padding
from npufit.runtime.program import Decoding, Entry, Layout, State, Step
from npufit.runtime.typed import UnknownKeyError, from_json
from npufit.runtime.windows import Link
from npufit.tensors.camera import Camera
from npufit.tensors.raw import Quantization, View
from npufit.tensors.resizing import Resize
from npufit.tensors.spec import TensorSpec, optional

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
REPORT = "report.html"
HEADER = "outputs.h"
TUNING = "tuning.json"
COMMANDS = "compile.sh"
SIMULATOR_FOLDER = "sim"


def entry_folder(number: int) -> str:
    """In a bundle of several entries, each has its files there."""
    return f"entry{number}"


@dataclass(frozen=True)
class Part:
    """One file for one engine, and the tensors that it takes and gives.

    Compilers drop outputs that they need not compute. Those are `copies` (name to source) of
    other tensors, or lie in the `constants` file.
    """

    file: str
    engine: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    copies: dict[str, str] = field(default_factory=dict)
    constants: Optional[str] = None
    # Of native code: the processor's architecture, and then its features.
    needs: Sequence[str] = ()
    # By tensor name. Absent or None: nobody has read it from the file.
    input_layouts: dict[str, Optional[Layout]] = field(default_factory=dict)
    output_layouts: dict[str, Optional[Layout]] = field(default_factory=dict)

    @property
    def sides(self) -> list[tuple[tuple[TensorSpec, ...], dict[str, Layout | None]]]:
        """The inputs and then the outputs, each with their layouts."""
        return [(self.inputs, self.input_layouts), (self.outputs, self.output_layouts)]

    def beside(self, name: str) -> str:
        """The bundle's name for a file that the backend wrote with this part."""
        folder, stem = self.file[: self.file.rfind("/") + 1], Path(self.file).stem
        return folder + (name if stem == "model" else f"{SIMULATOR_FOLDER}/{stem}/{name}")


@dataclass(frozen=True)
class Settings:
    """What a build was asked for, which a later run needs again."""

    chip: str
    precision: str
    toolkit: Optional[str] = None
    threads: Optional[int] = None
    vendor_options: dict[str, Any] = field(default_factory=dict)
    raw_outputs: bool = False
    camera: Optional[Camera] = None

    @property
    def traits(self) -> Precision:
        return PRECISIONS[self.precision]

    @property
    def engine_options(self) -> dict[str, Any]:
        """For a part that runs on the host. Beside an NPU, the options are its compiler's."""
        return self.vendor_options if self.chip in ("cpu", "cuda") else {}

    @property
    def compiled_camera(self) -> Camera | None:
        """The camera, if the compiled model takes its frames."""
        return self.camera if self.camera and self.camera.format else None

    def frame_places(self, part: Part) -> list[int]:
        camera = self.compiled_camera
        return [place for place, spec in enumerate(part.inputs) if camera and spec == camera.frame]


@dataclass(frozen=True)
class Manifest:
    """Without `entries`, as in format 1, it gets one that runs all `parts` in order."""

    npufit_version: str
    source: dict[str, str]
    target: str
    toolkit: Optional[str]
    compiled: bool
    settings: Settings
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    parts: tuple[Part, ...]
    tolerance: float
    verification: list[dict[str, Any]]
    files: dict[str, str]
    raw_outputs: dict[str, Quantization] = field(default_factory=dict)
    tail: dict[str, View] = field(default_factory=dict)
    entries: tuple[Entry, ...] = ()
    noise: tuple[NoiseInput, ...] = ()
    constants: tuple[Constant, ...] = ()
    padding: Optional[Padding] = None
    state: tuple[State, ...] = ()
    cache: Optional[Cache] = None
    # With it, a call runs these entries in turn, and does not choose one.
    chain: tuple[Link, ...] = ()
    # What all entries take. A call is held to the domain of its own entry.
    domain: dict[str, Bounds] = field(default_factory=dict)
    # The float outputs that the original kept finite on every sample.
    finite: tuple[str, ...] = ()
    # What turns the outputs into a result.
    decode: Optional[Decoding] = None

    def __post_init__(self) -> None:
        if not self.entries:
            steps = tuple(map(Step, range(len(self.parts))))
            entry = Entry(
                self.inputs, self.outputs, steps, self.raw_outputs, self.tail, self.domain
            )
            object.__setattr__(self, "entries", (entry,))

    def parts_of(self, entry: Entry) -> list[Part]:
        """In the order that they run."""
        return [self.parts[step.part] for step in entry.steps]

    @property
    def sample_specs(self) -> list[TensorSpec]:
        """What a user's samples may hold."""
        filled = [*(state.input for state in self.state), *(noise.input for noise in self.noise)]
        inputs = self.cache.sample_specs(self.entries[0].inputs) if self.cache else self.inputs
        return [*optional(inputs, filled), *(constant.spec for constant in self.constants)]

    @property
    def board_files(self) -> list[str]:
        return [name for name in self.files if SIMULATOR_FOLDER not in name.split("/")[:-1]]

    def write(self, folder: Path) -> None:
        content: dict[str, Any] = {"format_version": FORMAT_VERSION, **asdict(self)}
        for key in ("noise", "constants", "padding", "cache", "chain", "finite", "decode"):
            if not content[key]:
                del content[key]
        for key, usual in (("resize", asdict(Resize())), ("frames", None)):
            if (camera := content["settings"]["camera"]) and camera[key] == usual:
                del camera[key]
        for entry in (stored for stored in content["entries"] if not stored["indices"]):
            del entry["indices"]
        for part in content["parts"]:
            for side, key in (("inputs", "input_layouts"), ("outputs", "output_layouts")):
                part[key] = {spec["name"]: part[key].get(spec["name"]) for spec in part[side]}
        (folder / MANIFEST).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def checked_file(self, folder: Path, name: str) -> Path:
        """The path of one of the bundle's files, once it has proved to be what was built."""
        path = folder / name
        if name not in self.files or not is_within(path, folder):
            raise NpufitError(f"{name} is not a file of the bundle {folder}. Build it again.")
        if not path.is_file():
            raise NpufitError(f"{path} is missing. Copy the whole bundle again.")
        if sha256(path) != self.files[name]:
            raise NpufitError(f"{path} has changed since the build. Copy or build it again.")
        return path


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise NpufitError(
            f"{folder} is not a bundle: it has no {MANIFEST}. Give a folder from `npufit build`."
        )
    try:
        content = json.loads(path.read_bytes())
        version = content.pop("format_version")
        if version > FORMAT_VERSION:
            raise NpufitError(
                f"{folder} has bundle format {version}, and this npufit reads up to "
                f"{FORMAT_VERSION}. Upgrade npufit."
            )
        if version not in (1, FORMAT_VERSION):
            raise ValueError(f"there is no format {version}")
        if version > 1 and not content["entries"]:
            raise ValueError("it has no entry")
        manifest: Manifest = from_json(content, Manifest)
        _check(manifest)
        return manifest
    except UnknownKeyError as error:  # it may change what must run, so it cannot be skipped
        raise NpufitError(
            f"{path} has the key {error}, which this npufit does not know. Upgrade npufit, or "
            "build the bundle again with this one."
        ) from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise NpufitError(
            f"{path} is damaged ({summary(error)}). Copy or build the bundle again."
        ) from error


def _check(manifest: Manifest) -> None:
    """Raises a ValueError if its values contradict each other."""
    parts, first = manifest.parts, manifest.entries[0]
    if manifest.settings.precision not in PRECISIONS:
        raise ValueError(f"there is no precision {manifest.settings.precision!r}")
    used = {step.part for entry in manifest.entries for step in entry.steps}
    if used != set(range(len(parts))):
        raise ValueError("its steps do not match its parts")
    if (first.raw_outputs, first.tail) != (manifest.raw_outputs, manifest.tail):
        raise ValueError("raw_outputs or tail differs from the first entry's")
    owners: list[Manifest | Entry | Part] = [manifest, *manifest.entries, *parts]
    for owner in owners:
        for spec in (*owner.inputs, *owner.outputs):
            np.dtype(spec.dtype)  # raises for an unknown type
    for entry in manifest.entries:
        _check_entry(entry, manifest.parts_of(entry))
    for part in parts:
        for specs, layouts in part.sides:
            if unknown := layouts.keys() - _names(specs):
                raise ValueError(f"{part.file} has no tensor {min(unknown)!r} for that layout")
    if manifest.cache:
        manifest.cache.check(manifest.entries)
    if manifest.chain:
        _check_chain(manifest)
    for state in manifest.state:
        if state.input not in _names(first.inputs) or state.output not in _names(first.outputs):
            raise ValueError(f"the state {state.input}={state.output} names an unknown tensor")


def _check_chain(manifest: Manifest) -> None:
    if sorted(link.entry for link in manifest.chain) != [*range(len(manifest.entries))]:
        raise ValueError("its chain does not match its entries")
    made = _names(manifest.inputs)
    for link in manifest.chain:
        entry = manifest.entries[link.entry]
        if link.windows:
            link.windows.check(entry.inputs, entry.outputs)
        masks = {mask.name for mask in link.windows.masks} if link.windows else set()
        if missing := _names(entry.inputs) - masks - made:
            raise ValueError(f"{min(missing)!r} is read before an entry makes it")
        made |= _names(entry.outputs)
    if missing := _names(manifest.outputs) - made:
        raise ValueError(f"no entry makes {min(missing)!r}")


def _check_entry(entry: Entry, parts: Sequence[Part]) -> None:
    """Each tensor must be made before it is read, and each size must be a possible one."""
    if not parts or not entry.outputs:
        raise ValueError("an entry has no steps or no outputs")
    for spec in (*entry.inputs, *(spec for part in parts for spec in part.outputs)):
        if min(spec.static_shape or (), default=0) < 0:
            raise ValueError(f"{spec.name!r} has a negative size")
    made = _names(entry.inputs)
    if unknown := entry.domain.keys() - made:
        raise ValueError(f"its domain names {min(unknown)!r}, which is no input")
    if unknown := entry.indices.keys() - _names(parts[0].outputs):
        raise ValueError(f"its first step does not make the index {min(unknown)!r}")

    def require(names: set[str]) -> None:
        if missing := names - made:
            raise ValueError(f"{min(missing)!r} is read before a step makes it")

    for part in parts:
        require(_names(part.inputs))
        if part.constants:  # their names are in their own file, so any name may be one
            return
        made |= _names(part.outputs)
        require({*part.copies.values()})
        made |= {*part.copies}
    require({*entry.raw_outputs, *(view.raw for view in entry.tail.values())})
    require(_names(entry.outputs) - entry.tail.keys())


def _names(specs: Sequence[TensorSpec]) -> set[str]:
    return {spec.name for spec in specs}
