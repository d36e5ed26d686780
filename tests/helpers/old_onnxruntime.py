"""Faults of onnxruntime 1.23, the last one for Python 3.10."""

import onnxruntime
import pytest

IS_OLD = onnxruntime.__version__.startswith("1.23.")


def expect_its_wrong_average(request):
    reason = "onnxruntime 1.23 gives other values for some AveragePools with count_include_pad"
    request.applymarker(pytest.mark.xfail(IS_OLD, reason=reason, strict=True))
