"""The runtime as one file, on a PC whose Python has npufit's libraries but not npufit."""

import subprocess
import sys

import npufit


def test_it_does_not_take_itself_for_the_whole_of_npufit(tmp_path):
    file = npufit.pack_runtime(tmp_path / "npufit.pyz").output
    program = (
        f"import sys; sys.path.insert(0, {str(file)!r}); import onnx_ir; "
        "from npufit.backends.simulating import is_whole; print(is_whole())"
    )
    done = subprocess.run([sys.executable, "-I", "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False\n", "")
