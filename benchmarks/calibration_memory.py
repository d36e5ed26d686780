"""The peak memory of `npufit quantize` on all pictures of a folder, against a tenth of them.

python benchmarks/calibration_memory.py MODEL.onnx PHOTOS
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

IMAGENET = ("--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225")


def peak_megabytes(pictures):
    with tempfile.TemporaryDirectory() as scratch:
        for picture in pictures:
            Path(scratch, picture.name).symlink_to(picture.absolute())
        words = ("quantize", sys.argv[1], "--inputs", scratch, "-o", f"{scratch}/int8.onnx")
        child = subprocess.Popen([sys.executable, "-m", "npufit", *words, *IMAGENET])
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("npufit quantize failed")
    return usage.ru_maxrss / 1024


pictures = sorted(Path(sys.argv[2]).glob("*.JPEG"))
few, many = peak_megabytes(pictures[::10]), peak_megabytes(pictures)
print(f"{few:.0f} MB for a tenth, {many:.0f} MB for all {len(pictures)}: ratio {many / few:.2f}")
