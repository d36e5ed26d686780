"""`manifest.json`. docs/bundle.md describes each key."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from npufit.errors import NpufitError, summary
from npufit.files import sha256
from npufit.runtime.typed import is_a
from npufit.tensors.camera import Camera
from npufit.tensors.raw import Quantization, View
from npufit.tensors.spec import TensorSpec

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
REPORT = "report.html"
HEADER = "outputs.h"
TUNING = "tuning.json"
COMMANDS = "compile.sh"
SIMULATOR_FOLDER = "sim"


@dataclass(frozen=True)
class Part:
    """One file for one engine, and the tensors that it really takes and gives.

    Compilers drop outputs that they need not compute. Those are `copies` (name to source) of
    other tensors, or lie in the `constants` file.
    """

    file: str
    engine: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    copies: dict[str, str] = field(default_factory=dict)
    constants: str | None = None
    # Of native code: the processor's architecture, and then its features.
    needs: Sequence[str] = ()

    def beside(self, name: str) -> str:
        """The bundle's name for a file that the backend wrote with this part."""
        stem = Path(self.file).stem
        return name if stem == "model" else f"{SIMULATOR_FOLDER}/{stem}/{name}"


@dataclass(frozen=True)
class Settings:
    """What a build was asked for, which a later run needs again."""

    chip: str
    precision: str
    toolkit: str | None = None
    threads: int | None = None
    vendor_options: dict[str, Any] = field(default_factory=dict)
    raw_outputs: bool = False
    camera: Camera | None = None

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
    npufit_version: str
    source: dict[str, str]
    target: str
    toolkit: str | None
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

    @property
    def board_files(self) -> list[str]:
        return [name for name in self.files if not name.startswith(f"{SIMULATOR_FOLDER}/")]

    def write(self, folder: Path) -> None:
        content: dict[str, Any] = {"format_version": FORMAT_VERSION, **asdict(self)}
        for part in content["parts"]:
            if not part["needs"]:  # a board's older npufit does not know the key
                del part["needs"]
        (folder / MANIFEST).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def checked_file(self, folder: Path, name: str) -> Path:
        """The path of one of the bundle's files, once it has proved to be what was built."""
        path = folder / name
        if name not in self.files or not path.resolve().is_relative_to(folder.resolve()):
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
        camera = content["settings"].pop("camera", None)
        content["settings"] = Settings(**content["settings"], camera=camera and _camera(camera))
        for key, kind in (("raw_outputs", Quantization), ("tail", View)):
            content[key] = {name: kind(**each) for name, each in content.get(key, {}).items()}
        content["parts"] = tuple(Part(**_with_specs(part)) for part in content["parts"])
        manifest = Manifest(**_with_specs(content))
        if not is_a(manifest, Manifest) or not _adds_up(manifest):
            raise ValueError("its values do not fit together")
        return manifest
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise NpufitError(
            f"{path} is damaged ({summary(error)}). Copy or build the bundle again."
        ) from error


def _adds_up(manifest: Manifest) -> bool:
    """Whether each tensor that is read is made somewhere, and each size can be one."""
    parts = manifest.parts
    made = [*manifest.inputs, *(spec for part in parts for spec in part.outputs)]
    read = [*manifest.outputs, *(spec for part in parts for spec in part.inputs)]
    names = {spec.name for spec in made}.union(manifest.tail, *(part.copies for part in parts))
    # The names of constants are in their own file.
    linked = any(part.constants for part in parts) or all(spec.name in names for spec in read)
    sizes = (size for spec in made for size in spec.static_shape or ())
    return bool(parts and manifest.outputs) and linked and min(sizes, default=0) >= 0


def _camera(entry: dict[str, Any]) -> Camera:
    listed: dict[str, Any] = {key: tuple(entry[key]) for key in ("shape", "mean", "std")}
    return Camera(**entry | listed)


def _with_specs(entry: dict[str, Any]) -> dict[str, Any]:
    def spec(name: str, dtype: str, shape: list[Any] | None) -> TensorSpec:
        return TensorSpec(name, np.dtype(str(dtype)).name, None if shape is None else tuple(shape))

    return entry | {
        key: tuple(spec(**item) for item in entry[key]) for key in ("inputs", "outputs")
    }
