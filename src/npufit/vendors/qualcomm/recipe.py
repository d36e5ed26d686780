"""How onnxruntime-qnn is installed."""

from npufit.backends.sdk import Recipe

RECIPE = Recipe(
    name="qualcomm",
    distribution="onnxruntime-qnn",
    versions=("2.7.0",),
    pythons=("3.13", "3.12", "3.11"),
    licence_note=(
        "onnxruntime-qnn holds Qualcomm's proprietary QNN libraries, under Qualcomm's own terms, "
        "and is not part of npufit. With its dependencies it takes about 0.5 GB."
    ),
    installs=lambda version: [[f"onnxruntime-qnn=={version}", "onnx"]],
    check_statement="import onnx, onnxruntime, onnxruntime_qnn",
    version_statement="import importlib.metadata as m; print(m.version('onnxruntime-qnn'))",
)
