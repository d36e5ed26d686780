"""Runs npufit's command line, and writes the imitation of the int8 plan that it ends with.

python benchmarks/accuracy/with_imitation.py IMITATION.onnx build ...
"""

import sys
from pathlib import Path

from npufit.building.search import summary
from npufit.building.search.quantizer import BY_EFFECT, elsewhere_in
from npufit.cli.main import main
from npufit.graph.io import save_model
from npufit.transforms.quantization.imitation import imitation_of

FILE, int8_summary = Path(sys.argv.pop(1)), summary.int8_summary


def also_writing(search, best):
    plan, target = best.plan.int8, best.target
    if plan.method == BY_EFFECT:
        model = search.builder.quantizer(best).model(plan, target)
        save_model(imitation_of(model, target.profile.int8, plan.kept, elsewhere_in(target)), FILE)
    return int8_summary(search, best)


summary.int8_summary = also_writing
sys.exit(main())
