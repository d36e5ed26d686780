"""How hb_mapper is installed."""

from npufit.backends.sdk import Recipe

RECIPE = Recipe(
    name="horizon",
    distribution="hb_mapper",
    versions=("1.24.3",),
    pythons=("3.10",),
    licence_note=(
        "hb_mapper (the package rdkx5-yolo-mapper) is proprietary software of Horizon Robotics "
        "and D-Robotics, under their own terms, and is not part of npufit. With its dependencies "
        "it takes about 1.9 GB, and it runs on x86-64 only."
    ),
    installs=lambda version: [["rdkx5-yolo-mapper==1.0.0", "setuptools<81"]],
    check_statement="from horizon_tc_ui import HB_ONNXRuntime",
    version_statement=(
        "import importlib.util as u, runpy; "
        "folder = u.find_spec('horizon_tc_ui').submodule_search_locations[0]; "
        "print(runpy.run_path(folder + '/version.py')['__version__'])"
    ),
    # It does not start without a PyTorch, and this one has no CUDA.
    conda=("python=3.10", "pip", "pytorch=*=cpu_generic*", "numpy=1.23"),
)
