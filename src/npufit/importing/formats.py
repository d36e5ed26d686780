"""Which framework a model is from."""

import re
import zipfile
from contextlib import suppress
from pathlib import Path

from npufit.errors import NpufitError

_BY_SUFFIX = {".h5": "keras", ".hdf5": "keras", ".keras": "keras", ".tflite": "tflite"}
_PICKLES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth", ".tar")
_CODE_IN_A_PROGRAM = re.compile(r"/(aotinductor/|custom_obj_|opaque_obj_)")
_HOW_TO_EXPORT = """{path} is a pickled checkpoint. \
It can run any code and holds no graph, so it is not opened. Export it where its class is defined:
    model.load_state_dict(torch.load({name!r}, weights_only=True))
    example = (torch.randn(1, 3, 224, 224),)  # your model's inputs
    torch.export.save(torch.export.export(model.eval(), example), "model.pt2")"""


def kind_of(path: Path) -> tuple[str, Path]:
    """ "onnx", "frozen", "saved", "keras", "tflite" or "pt2", and the path to open."""
    if path.name == "saved_model.pb" and path.is_file():
        return "saved", path.parent
    if (path / "saved_model.pb").is_file():
        return "saved", path
    if not path.is_file():
        return "onnx", path
    with path.open("rb") as file:
        start = file.read(64)
    suffix, members = path.suffix.lower(), _members(path) if start.startswith(b"PK") else []
    if any(m.endswith(("/archive_format", "serialized_exported_program.json")) for m in members):
        if any(map(_CODE_IN_A_PROGRAM.search, members)):
            raise NpufitError(
                f"{path} holds pickled objects or native code. Export it with tensors alone."
            )
        return "pt2", path
    if any(member.endswith("data.pkl") for member in members) or (
        start[:1] == b"\x80" and suffix in _PICKLES
    ):
        raise NpufitError(_HOW_TO_EXPORT.format(path=path, name=path.name))
    # A GraphDef starts with a node, and an ONNX model with its IR version.
    if suffix == ".pb" and start[:1] == b"\n":
        return "frozen", path
    if suffix == ".pt2" and start.startswith(b"PK"):
        raise NpufitError(
            f"{path} is incomplete, or is not an exported program. Export or copy it again."
        )
    not_a_model = not start or start.lstrip().startswith((b"version https:", b"<"))
    return "onnx" if not_a_model else _BY_SUFFIX.get(suffix, "onnx"), path


def _members(path: Path) -> list[str]:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.namelist()
    return []
