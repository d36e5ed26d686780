"""How tpu_mlir is installed."""

from npufit.backends.sdk import Recipe

_REQUIREMENTS = (
    "numpy==1.24.3",
    "scipy==1.11.1",
    "onnx==1.14.1",
    "onnxruntime==1.16.3",
    "onnxruntime_extensions==0.14.0",
    "onnxsim==0.4.17",
    "opencv-python-headless==4.8.0.76",
    "pandas==2.0.3",
    "plotly==5.15.0",
    "protobuf==3.20.3",
    "scikit-learn==1.6.1",
    "transformers==5.6.2",
    "setuptools<81",
    "graphviz",
    "Pillow",
    "psutil",
    "tqdm",
)
# The package brings copies of the system's libraries, which clash with a newer system's.
_USE_THE_SYSTEMS_LIBRARIES = """
import importlib.util, pathlib, sys
package = importlib.util.find_spec("tpu_mlir").submodule_search_locations[0]
folder = pathlib.Path(package, "lib", "third_party")
for name in ("libc", "libm", "libpthread", "libstdc++", "libgcc_s"):
    for file in folder.glob(name + ".so*"):
        file.unlink()
(folder / "libstdc++.so.6").symlink_to(pathlib.Path(sys.prefix, "lib", "libstdc++.so.6"))
"""

RECIPE = Recipe(
    name="sophgo",
    distribution="tpu_mlir",
    versions=("1.30.2",),
    pythons=("3.10",),
    licence_note=(
        "tpu_mlir is Sophgo's software, under Sophgo's own terms, and is not part of npufit. "
        "With its dependencies it takes about 2.7 GB, and it runs on x86-64 only."
    ),
    installs=lambda version: [_REQUIREMENTS, ["--no-deps", f"tpu_mlir=={version}"]],
    check_statement="import tpu_mlir, pymlir",
    version_statement="import importlib.metadata as m; print(m.version('tpu_mlir'))",
    # It does not start without a PyTorch, and this one has no CUDA.
    conda=("python=3.10", "pip", "pytorch=*=cpu_generic*", "numpy=1.24.3"),
    setup_statement=_USE_THE_SYSTEMS_LIBRARIES,
)
