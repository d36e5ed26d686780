"""Exported projects, built and run as a user would."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import npufit

ON_BOARD = Path(__file__).parents[2] / ".venv" / "on-board"
_STRICT = "-Wall -Wextra -Werror -pedantic"
# For each kind of board: its compiler, and what runs its programs here.
SYSTEMS = {
    "host": ("cc", []),
    "aarch64": ("aarch64-linux-gnu-gcc", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]),
    "armhf": ("arm-linux-gnueabihf-gcc", ["qemu-arm", "-L", "/usr/arm-linux-gnueabihf"]),
}


@dataclass
class Project:
    folder: Path
    system: str

    def run(self, *words, program="build/verify"):
        command = [*SYSTEMS[self.system][1], program, *map(str, words)]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=300)

    def verify(self):
        return self.run("model", 0)

    def assert_verifies(self):
        done = self.verify()
        assert done.returncode == 0, done.stdout + done.stderr
        assert "agrees (" in done.stdout
        return done.stdout


def cmake(folder, system="host", *, sanitize=True, **variables):
    """On the host, with the address and undefined-behaviour sanitizers."""
    checks = " -fsanitize=address,undefined -fno-sanitize-recover=all"
    variables["CMAKE_C_FLAGS"] = _STRICT + checks * (sanitize and system == "host")
    variables |= {"CMAKE_C_COMPILER": SYSTEMS[system][0], "CMAKE_BUILD_TYPE": "Debug"}
    variables |= (
        {"CMAKE_PREFIX_PATH": ON_BOARD} if system == "host" else {"CMAKE_SYSTEM_NAME": "Linux"}
    )
    settings = [f"-D{name}={value}" for name, value in variables.items()]
    _run_cmake(folder, "-B", "build", *settings)
    _run_cmake(folder, "--build", "build")
    return Project(folder, system)


def installed(folder, preset, **variables):
    """The folder for the board, by the two commands of the export's README."""
    settings = (f"-D{name}={value}" for name, value in variables.items())
    _run_cmake(folder, "--preset", preset, *settings)
    _run_cmake(folder, "--build", "--preset", preset)
    return folder / f"build-{preset}" / "install"


def exported(bundle, system="host", *, plain_c=None, **variables):
    folder = bundle.with_name(f"{bundle.name}-{system}")
    npufit.export(bundle, folder, plain_c=plain_c)
    return cmake(folder, system, **variables)


def application(folder, source, *exports, **variables):
    """A user's own project around these exports, whose program is build/app."""
    names = [next(export.glob("src/*model.c")).stem for export in exports]
    added = "".join(
        f"add_subdirectory({export} {n})\n" for export, n in zip(exports, names, strict=True)
    )
    folder.mkdir()
    (folder / "app.c").write_text(source)
    (folder / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.13)\nproject(app C)\n{added}add_executable(app app.c)\n"
        f"target_link_libraries(app PRIVATE {' '.join(names)})\n"
    )
    return cmake(folder, **variables)


def open_with(project, folder, *options, **variables):
    """For each of these initializers of npufit_options: why `net_model` does not open, or ""."""
    source = f"""
        #include <stdio.h>
        #include "net_model.h"

        int main(int count, char **words) {{
            npufit_options options[] = {{{", ".join(options)}}};
            for (int i = 0; i < {len(options)}; i++) {{
                net_model *model;
                bool failed = net_model_open(&model, words[count - 1], &options[i]);
                printf("\\nopen:%s\\n", failed ? net_model_error(model) : "");
                net_model_close(model);
            }}
            return 0;
        }}
    """
    app = application(folder, source, project.folder, **variables)
    return re.findall(
        r"^open:(.*)", app.run(project.folder / "model", program="build/app").stdout, re.M
    )


def exported_over(project, bundle):
    """Another bundle in a project that is built already, so that only what differs is compiled."""
    fresh = npufit.export(bundle, bundle.with_name(f"{bundle.name}-c")).output
    for file in (path for path in fresh.rglob("*") if path.is_file()):
        own = project.folder / file.relative_to(fresh)
        if not own.exists() or own.read_bytes() != file.read_bytes():
            own.write_bytes(file.read_bytes())
    _run_cmake(project.folder, "--build", "build")
    return project


def _run_cmake(folder, *words):
    done = subprocess.run(["cmake", *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
