"""`npufit targets` and `npufit sdk`."""

from npufit.backends import sdk
from npufit.backends.protocol import backend_names, get_backend
from npufit.errors import NpufitError, choices
from npufit.listings import Sdk, SdkResult, Target, TargetsResult
from npufit.profiles.load import shipped_precisions, usable_profiles


def targets() -> TargetsResult:
    """The shipped targets, and whether each one's toolchain is installed."""
    found = []
    for name, profile in usable_profiles().items():
        backend = get_backend(profile.backend)
        precisions, version = tuple(shipped_precisions(name)), backend.installed_version(None)
        found.append(Target(name, profile.description, precisions, backend.toolchain, version))
    return TargetsResult(True, tuple(found))


def sdk_list() -> SdkResult:
    """The vendor toolchains that npufit can install or has been pointed to."""
    sdks = []
    for name, recipe in _recipes().items():
        in_use = sdk.find(recipe, None)
        for version in dict.fromkeys([*recipe.versions, *([in_use.version] if in_use else [])]):
            found = sdk.find(recipe, version)
            sdks.append(Sdk(name, version, found is not None, found.python if found else None))
    return SdkResult(True, tuple(sdks))


def sdk_install(name: str, *, toolkit: str | None = None) -> SdkResult:
    """Installs a vendor's toolchain in an environment of its own, unless it is there and works."""
    recipes = _recipes()
    if name.lower() not in recipes:
        raise NpufitError(f"there is no SDK {name!r}. {choices(name, recipes)}")
    made = sdk.install(recipes[name.lower()], toolkit)
    return SdkResult(True, (Sdk(name.lower(), made.version, True, made.python),))


def _recipes() -> dict[str, sdk.Recipe]:
    recipes = (get_backend(name).recipe for name in backend_names())
    return {recipe.name: recipe for recipe in recipes if recipe}
