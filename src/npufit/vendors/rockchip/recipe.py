"""How rknn-toolkit2 is installed."""

from npufit.backends.sdk import Recipe

# The toolkit's own requirements ask for an older PyTorch and for OpenCV with a GUI. These do.
_REQUIREMENTS = (
    "torch==2.13.0",
    "protobuf==4.25.4",
    "numpy==1.26.4",
    "onnx==1.18.0",
    "onnxruntime",
    "opencv-python-headless<4.12",
    "setuptools<81",
    "fast-histogram",
    "psutil",
    "ruamel.yaml",
    "scipy",
    "tqdm",
)

RECIPE = Recipe(
    name="rknn",
    distribution="rknn-toolkit2",
    versions=("2.5.0", "2.3.2"),
    pythons=("3.12", "3.11", "3.10"),
    licence_note=(
        "rknn-toolkit2 is Rockchip's proprietary software, under Rockchip's own terms, and is "
        "not part of npufit. With its dependencies it takes about 1.5 GB where pip is offered a "
        "CPU build of PyTorch, and about 6 GB where it gets the CUDA build."
    ),
    installs=lambda version: [_REQUIREMENTS, ["--no-deps", f"rknn-toolkit2=={version}"]],
    check_statement="from rknn.api import RKNN",
    version_statement="import importlib.metadata as m; print(m.version('rknn-toolkit2'))",
)
