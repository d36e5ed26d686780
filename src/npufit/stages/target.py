"""A target as the options ask for it: its profile, its backend and the settings of a build."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from npufit.backends.protocol import Backend, get_backend
from npufit.errors import NpufitError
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

    def require_compiler(self, *, optional: bool = True) -> None:
        if self.installed:
            return
        wanted, recipe = self.settings.toolkit, self.backend.recipe
        name = f"{self.backend.toolchain} {wanted or ''}".strip()
        if recipe is None:
            raise NpufitError(f"{name} is not installed. Install it, or leave out --toolkit.")
        option = f" --toolkit {wanted}" if wanted else ""
        otherwise = ", or go without it by --no-compiler" if optional else ""
        raise NpufitError(
            f"{self.profile.name} needs {name}, which is not installed. Install it with "
            f"`npufit sdk install {recipe.name}{option}`{otherwise}."
        )


def choose_target(
    target: StrPath,
    toolkit: str | None,
    precision: str | None,
    threads: int | None = None,
    vendor_options: Mapping[str, Any] | None = None,
) -> Target:
    precision = precision and precision.lower()
    require_threads(threads)
    backend = get_backend(load_profile(target, precision, toolkit).backend)
    installed = backend.installed_version(toolkit)
    profile = load_profile(target, precision, toolkit or installed)
    precision = profile.precision
    notices = []
    if profile.toolkit and (toolkit or installed) not in (None, profile.toolkit):
        notices.append(
            f"the profile is for {backend.toolchain} {profile.toolkit}, not {toolkit or installed}"
        )
    conditions = f"{backend.toolchain} {profile.toolkit or ''}".strip() + f", {precision}"
    settings = Settings(profile.chip, precision, toolkit, threads, dict(vendor_options or {}))
    return Target(
        profile, backend, settings, installed, Assessor(profile, conditions), tuple(notices)
    )
