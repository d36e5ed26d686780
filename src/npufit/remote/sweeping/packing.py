"""The files that a cell needs, by their absolute paths."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from npufit.files import files_under
from npufit.graph.io import load_model
from npufit.importing.formats import kind_of
from npufit.profiles.load import read_toml
from npufit.tensors.dataset import is_dataset, read_dataset
from npufit.tensors.samples import sample_files


def absolute(path: os.PathLike[str] | str) -> Path:
    """Links stay, as a model's weights are named from the folder of its link."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def model_files(model: Path) -> list[Path]:
    kind, path = kind_of(model)
    if kind == "onnx":
        return [*map(absolute, load_model(path).files)]
    return files_under(path)


def profile_files(profile: Path) -> Iterator[Path]:
    """It has been loaded, so what it inherits ends somewhere."""
    yield profile
    if (parent := read_toml(profile).get("inherits", "")).lower().endswith(".toml"):
        yield from profile_files(absolute(profile.parent / parent))


def other_files(paths: Mapping[str, str]) -> list[Path]:
    profiles = profile_files(Path(paths["target"])) if "target" in paths else ()
    return [*profiles, *map(absolute, sample_files(paths.get("inputs")))]


def content_of(file: Path, inputs: str | None) -> bytes:
    """A list of samples may hold absolute paths, which would lead nowhere on a worker."""
    if str(file) != inputs or not is_dataset(file):
        return file.read_bytes()
    rows = ((os.path.relpath(path, file.parent) for path in row) for row in read_dataset(file))
    return "\n".join(map(" ".join, rows)).encode()
