"""What the search for speed gains on an NPU, by the compiler's figures. Untested on hardware.

    python benchmarks/npu_speed.py CHIP PRECISION MODEL[:SIZES]...

SIZES, such as 1,3,480,480, pins the first input. Each model is built on one seeded sample, as the
values do not change a time. No bundle is written, and int8 is the vendor's plain one. The gain
is against the vendor's compiler alone; where that refuses the file, against npufit's first build.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import onnx

from npufit.analysis.random_samples import seeded_samples
from npufit.building.repairs import all_repairs, faster_code
from npufit.building.search.builder import Builder
from npufit.building.search.search import Search
from npufit.building.speed.gain import compared_estimate
from npufit.job.job import Job
from npufit.options import Options


def searched(path, sizes, chip, precision, scratch):
    first = onnx.load(path, load_external_data=False).graph.input[0].name
    shapes = {first: [*map(int, sizes.split(","))]} if sizes else None
    options = Options.of({"precision": precision, "shapes": shapes, "repair": False})
    job = Job(path, chip, options, bundles=True)
    job.options = options.updated(inputs=seeded_samples(job.source.simplified.graph, 1))
    if precision == "int8":  # one sample says nothing of accuracy
        job.options = job.options.updated(tolerance=1000.0)
    # Horizon's last compile takes minutes, and would have to be made for both sides.
    repairs = [repair for repair in all_repairs() if repair is not faster_code.REPAIR]
    with job.budget.running():
        job.run_original()
        search = Search(Builder(job, Path(scratch)), repairs)
        best = search.run()
        return search, best, compared_estimate(search, best)


def main(chip, precision, *models):
    gains = []
    print(
        "| Model | Vendor alone, ms | First build | Final | Gain | Of the peak | Errors | Forms |"
    )
    for model in models:
        path, _, sizes = model.partition(":")
        with tempfile.TemporaryDirectory() as scratch:
            search, best, estimate = searched(path, sizes, chip, precision, scratch)
        name = Path(path).stem
        if not best.works or not estimate or not estimate.first_build_seconds:
            print(f"| {name} | no pair of builds: {search.trials[0]}; in the end {best} |")
            continue
        before, after = estimate.first_build_seconds * 1e3, estimate.seconds * 1e3
        alone = (estimate.vendor_alone_seconds or 0) * 1e3
        gains.append((alone or before) / after)
        times = (f"{time:.3g}" if time else "" for time in (alone, before, after))
        peak = f"{estimate.peak_share:.0%}" if estimate.peak_share else ""
        errors = f"{search.trials[0].error:.2g}, {best.error:.2g}"
        forms = ", ".join(f"{form.code} {form.variant}" for form in best.plan.fast_forms)
        cells = name, *times, f"{gains[-1]:.2f}", peak, errors, forms
        print(f"| {' | '.join(cells)} |", flush=True)
    if gains:
        print(f"geometric mean of {len(gains)}: {statistics.geometric_mean(gains):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
