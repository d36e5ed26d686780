"""A generated C header, compiled and called as firmware would."""

import subprocess

import numpy as np


def through_c(header, statement, given, dtype, count):
    """Runs `statement` with the array `given`, and returns the `count` values of `made`."""
    given_type, made_type = (
        "float" if np.dtype(kind).kind == "f" else f"{np.dtype(kind)}_t"
        for kind in (given.dtype, dtype)
    )
    program = f"""
        #include <stdio.h>
        #include "{header.name}"
        static {given_type} given[{given.size}];
        static {made_type} made[{count}];
        int main(void) {{
            if (!fread(given, sizeof given, 1, stdin)) return 1;
            {statement}
            return !fwrite(made, sizeof made, 1, stdout);
        }}"""
    binary = header.parent.parent / f"{header.parent.name}-firmware"
    strict = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]
    command = ["cc", *strict, "-I", header.parent, "-x", "c", "-", "-lm", "-o", binary]
    subprocess.run(command, input=program, text=True, check=True)
    done = subprocess.run([binary], input=given.tobytes(), capture_output=True, check=True)
    return np.frombuffer(done.stdout, dtype)
