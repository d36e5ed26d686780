"""The model that a bundle was built from."""

from pathlib import Path

from npufit.files import sha256
from npufit.graph.io import load_model
from npufit.runtime.manifest import read_manifest


def original_of(bundle: Path) -> Path | None:
    """If it is an ONNX file that lies beside the bundle or in the working folder, unchanged."""
    source = read_manifest(bundle).source
    for path in (folder / Path(source["file"]).name for folder in (bundle.parent, Path())):
        if (
            path.suffix == ".onnx"
            and path.is_file()
            and sha256(*load_model(path).files) == source["sha256"]
        ):
            return path
    return None
