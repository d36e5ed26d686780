"""Copies of a model that are only quantized, by onnxruntime's quantizer in its QDQ form."""

import contextlib
import io
import logging
import tempfile
from pathlib import Path

import onnx
from engine import LAYERS, fold_constants, unstacked
from onnxruntime import quantization

# Calibration, weights' scales, activations' range, what is quantized, share of the samples.
STYLES = [
    ("MinMax", "per-channel", "asymmetric", "every operator", 1),
    ("MinMax", "per-tensor", "asymmetric", "every operator", 0.5),
    ("MinMax", "per-channel", "symmetric", "every operator", 0.5),
    ("Percentile", "per-channel", "asymmetric", "every operator", 0.5),
    ("Entropy", "per-channel", "asymmetric", "every operator", 0.5),
    ("MinMax", "per-channel", "asymmetric", "layers", 1),
    ("MinMax", "per-tensor", "symmetric", "layers", 0.5),
    ("Percentile", "per-channel", "asymmetric", "layers", 0.5),
    ("MinMax", "per-channel", "asymmetric", "layer inputs", 0.25),
    ("MinMax", "per-tensor", "asymmetric", "layer inputs", 1),
    ("Percentile", "per-channel", "asymmetric", "layer inputs", 1),
    ("Entropy", "per-channel", "symmetric", "layer inputs", 0.5),
]


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def _quantize(source, feeds, method, scales, activations, scope):
    target = source.with_name("int8.onnx")
    symmetric = activations == "symmetric"
    # The calibrators print their progress.
    with contextlib.redirect_stdout(io.StringIO()):
        quantization.quantize_static(
            source,
            target,
            _Reader(feeds),
            quant_format=quantization.QuantFormat.QDQ,
            op_types_to_quantize=None if scope == "every operator" else LAYERS,
            per_channel=scales == "per-channel",
            activation_type=quantization.QuantType["QInt8" if symmetric else "QUInt8"],
            weight_type=quantization.QuantType.QInt8,
            calibrate_method=quantization.CalibrationMethod[method],
            extra_options={
                "ActivationSymmetric": symmetric,
                "OpTypesToExcludeOutputQuantization": LAYERS if scope == "layer inputs" else [],
            },
        )
    # Dequantizing the weights once gives the same numbers, and saves doing it on each sample.
    return fold_constants(onnx.load(target), feeds[0])


def copies(fused, calibration, rng):
    """Yields each style's description and model."""
    # The quantizer warns on the root logger about every tensor that it leaves alone.
    logging.getLogger().setLevel(logging.ERROR)
    feeds = list(unstacked(calibration))
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "float.onnx")
        onnx.save(fused, source)
        for *style, share in STYLES:
            subset = [feeds[i] for i in rng.permutation(len(feeds))[: int(share * len(feeds))]]
            yield ", ".join([*style, f"{len(subset)} samples"]), _quantize(source, subset, *style)
