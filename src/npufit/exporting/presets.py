"""CMakePresets.json: for each system that a board may have, how a PC builds for it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from npufit.errors import require_known

NATIVE = "native"


@dataclass(frozen=True)
class System:
    description: str
    # What the PC must have. Completes "It needs ...".
    needs: str
    variables: Mapping[str, str]


def _with_compiler(
    description: str, system: str, processor: str, compiler: str, **more: str
) -> System:
    variables = {"CMAKE_SYSTEM_NAME": system, "CMAKE_SYSTEM_PROCESSOR": processor}
    # Else the install step rewrites the program's library path, and fails for a static program.
    variables |= {"CMAKE_BUILD_WITH_INSTALL_RPATH": "ON", "CMAKE_C_COMPILER": compiler, **more}
    return System(description, f"`{compiler}` on `PATH`", variables)


def _android(description: str, abi: str) -> System:
    variables = {
        "CMAKE_TOOLCHAIN_FILE": "$env{ANDROID_NDK_HOME}/build/cmake/android.toolchain.cmake",
        "ANDROID_ABI": abi,
        "ANDROID_PLATFORM": "android-24",
    }
    return System(description, "the NDK's folder in `ANDROID_NDK_HOME`", variables)


SYSTEMS = {
    "linux-aarch64": _with_compiler(
        "64-bit Arm Linux", "Linux", "aarch64", "aarch64-linux-gnu-gcc"
    ),
    "linux-armhf": _with_compiler("32-bit Arm Linux", "Linux", "arm", "arm-linux-gnueabihf-gcc"),
    "linux-armhf-uclibc": _with_compiler(
        "32-bit Arm Linux with uClibc", "Linux", "arm", "arm-rockchip830-linux-uclibcgnueabihf-gcc"
    ),
    # The compiler and flags of milkv-duo/duo-examples, envsetup.sh.
    "linux-riscv64-musl": _with_compiler(
        "RISC-V Linux with musl, on a C906 core",
        "Linux",
        "riscv64",
        "riscv64-unknown-linux-musl-gcc",
        CMAKE_C_FLAGS="-mcpu=c906fdv -march=rv64imafdcv0p7xthead -mcmodel=medany -mabi=lp64d",
    ),
    "android-arm64": _android("64-bit Android", "arm64-v8a"),
    "android-arm": _android("32-bit Android", "armeabi-v7a"),
    # That is llvm-mingw. Microsoft's compiler lacks C99's arrays of variable length.
    "windows-arm64": _with_compiler(
        "Windows on Arm", "Windows", "ARM64", "aarch64-w64-mingw32-clang"
    ),
}


def systems_named(names: Sequence[str]) -> dict[str, System]:
    for name in names:
        require_known(name, SYSTEMS, "the vendor's plug-in names the unknown system")
    return {name: SYSTEMS[name] for name in names}


def presets_file(systems: Mapping[str, System]) -> str:
    """A build also installs. It does so inside its own folder, which a later export may replace."""
    presets = {NATIVE: System("This machine", "", {}), **systems}
    content = {
        "version": 3,
        "configurePresets": [
            {
                "name": name,
                "displayName": system.description,
                "binaryDir": f"${{sourceDir}}/build-{name}",
                "installDir": f"${{sourceDir}}/build-{name}/install",
                "cacheVariables": dict(system.variables),
            }
            for name, system in presets.items()
        ],
        "buildPresets": [
            {"name": name, "configurePreset": name, "targets": ["install"]} for name in presets
        ],
    }
    return json.dumps(content, indent=2) + "\n"
