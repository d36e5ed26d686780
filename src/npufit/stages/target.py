"""A target as the options ask for it: its profile, its backend and the settings of a build."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from npufit.backends.protocol import Backend, get_backend
from npufit.errors import NpufitError, choices
from npufit.files import StrPath
from npufit.profiles.assess import Assessor
from npufit.profiles.load import load_profile
from npufit.profiles.schema import Profile
from npufit.runtime.loaded import require_threads
from npufit.runtime.manifest import Settings


@dataclass(frozen=True)
class Target:
    profile: Profile
    backend: Backend
    settings: Settings
    # The toolchain's version, if it is installed.
    installed: str | None
    assessor: Assessor
    notices: tuple[str, ...]

    def require_compiler(self) -> None:
        if self.installed:
            return
        wanted, recipe = self.settings.toolkit, self.backend.recipe
        name = f"{self.backend.toolchain} {wanted or ''}".strip()
        if recipe is None:
            raise NpufitError(f"{name} is not installed. Install it, or leave out --toolkit.")
        option = f" --toolkit {wanted}" if wanted else ""
        raise NpufitError(
            f"{self.profile.name} needs {name}, which is not installed. Install it with "
            f"`npufit sdk install {recipe.name}{option}`, or go without it by --no-compiler."
        )


def choose_target(
    target: StrPath,
    toolkit: str | None,
    precision: str | None,
    threads: int | None = None,
    vendor_options: Mapping[str, Any] | None = None,
) -> Target:
    profile = load_profile(target)
    backend = get_backend(profile.backend)
    precision = (precision or profile.precisions[0]).lower()
    if precision not in profile.precisions:
        known = choices(precision, profile.precisions, guess=False)
        raise NpufitError(f"the {profile.name} profile has no precision {precision!r}. {known}")
    require_threads(threads)
    installed = backend.installed_version(toolkit)
    notices = []
    if profile.toolkit and (toolkit or installed) not in (None, profile.toolkit):
        notices.append(
            f"the profile was measured with {backend.toolchain} {profile.toolkit}, "
            f"not {toolkit or installed}"
        )
    conditions = f"{backend.toolchain} {profile.toolkit or ''}".strip() + f", {precision}"
    settings = Settings(profile.chip, precision, toolkit, threads, dict(vendor_options or {}))
    return Target(
        profile, backend, settings, installed, Assessor(profile, conditions), tuple(notices)
    )
