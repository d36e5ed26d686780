"""`npufit explain`, from the same tables that the findings and rules come from."""

from npufit import codes
from npufit.backends import protocol
from npufit.errors import NpufitError
from npufit.profiles.assess import OPERATOR_CODES
from npufit.profiles.constants import HUGE_FILL, LOST_FLOOR
from npufit.profiles.measures import MEASURES
from npufit.profiles.overflow import AT_AN_EDGE, OVERFLOW
from npufit.profiles.patterns import PATTERNS
from npufit.results import CRASH, PLACE_NOT_MET, ExplainResult, Explanation
from npufit.transforms.placement.constraints import OWN_PART
from npufit.transforms.rewrites.alternatives import keep_apart
from npufit.transforms.rewrites.driver import (
    ADAPTS,
    ASKS,
    AT_EDGES,
    REQUEST,
    WRITES_OUT,
    WRITTEN_OUT,
)
from npufit.transforms.rewrites.rule import all_rules
from npufit.transforms.rewrites.speed import prelu_by_convolutions

_CHANGE_THE_MODEL = (
    "If no rule helps, use another operator when you export, or end the model before it with "
    "--outputs and do the rest in your program."
)
_FINDINGS = {
    codes.NEWER_OPSET: (
        "the opset is newer than the target takes",
        "`fix` and `build` convert the model, and expand the operators that the older opset lacks.",
    ),
    codes.NOT_CONVERTIBLE: (
        "a node has no equivalent form at the target's opset",
        "The model keeps its opset, and no rule runs. Export it at the target's opset.",
    ),
    codes.SYMBOLIC_BATCH: (
        "the batch is symbolic",
        "The target takes fixed shapes. `fix` and `build` set the batch to 1, or as --shape says.",
    ),
    codes.FITTED_DIFFERS: (
        "the fitted model differs from the original",
        "Nothing is written. Unless --tolerance is below rounding, this is a fault of npufit's.",
    ),
    codes.COMPILED_DIFFERS: (
        "the built model differs from the original",
        "The compiler changed the function, or the precision is too low for this model. `npufit "
        "diff --target` names the layer, and `npufit reduce` cuts it out for the vendor.",
    ),
    codes.OVER_BUDGET: (
        "the int8 model is over its accuracy budget",
        "The finding names the layers whose rounding harms the outputs most. Calibrate on more "
        "real samples, end the model before them with --outputs, or build in a float precision.",
    ),
    PLACE_NOT_MET: (
        "a node cannot run on the device that was requested for it",
        "It and its colocation group run on the CPU. The finding's first node is the one that "
        "forces this. With --strict-placement the build fails instead.",
    ),
    codes.NOT_ONNX: (
        "the operator is not a standard ONNX operator",
        "`fix` and `build` write it out in standard operators.",
    ),
    OWN_PART: (
        "the chip refuses these nodes or gets them wrong, so they run in a CPU part",
        f"The bundle's parts run in order, and each costs a round trip. {_CHANGE_THE_MODEL}",
    ),
    OPERATOR_CODES["cpu"]: (
        "the operator runs on the CPU",
        f"Each CPU layer costs a round trip of its tensors. {_CHANGE_THE_MODEL}",
    ),
    OPERATOR_CODES["refused"]: ("the operator does not build", _CHANGE_THE_MODEL),
    OPERATOR_CODES["unknown"]: (
        "nobody has measured the operator",
        "`check --compiler` asks the compiler about this model.",
    ),
    OPERATOR_CODES["wrong"]: ("the operator builds with wrong answers", _CHANGE_THE_MODEL),
    OVERFLOW: (
        "a tensor passes 65,504, where fp16 ends",
        "The simulator hides this, and a chip gives infinity. Scale the values down before this "
        "node. `check` looks for it with --inputs, or where the model has a square or an Exp.",
    ),
    LOST_FLOOR: (
        "an epsilon or a floor is too small for fp16",
        "Numbers under 6e-8 are zero in fp16, so silence or padding is divided by zero, or reaches "
        "a Log as zero. `fix` and `build` write an equal form that stays in range.",
    ),
    HUGE_FILL: (
        "a mask's fill is too large for fp16",
        "It becomes infinite, and zero times infinity is NaN. Before a Softmax, `fix` and `build` "
        "write an equal form. Elsewhere, export the model with a fill such as -10,000.",
    ),
    AT_AN_EDGE: (
        "the answer is wrong on an edge sample",
        "npufit makes samples of its own, such as silence and padding. On one, the answer differs "
        "from the original's, and no equal form helps. `build` also tries a CPU part. If you give "
        "such a sample with --inputs, `npufit diff --target` names the layer.",
    ),
    protocol.CPU_LAYER: (
        "the compiler puts a layer on the CPU",
        f"It gives no reason, and the profile knows none. {_CHANGE_THE_MODEL}",
    ),
    protocol.REFUSAL: (
        "the compiler stops with an error",
        "The finding quotes its last message, and the profile knows no cause. `npufit reduce` "
        "finds the node; another --toolkit may build it.",
    ),
    protocol.ERROR_LINE: (
        "the compiler logs an error and goes on",
        "Such a build can simulate well and fail on the chip, so it counts as refused.",
    ),
    protocol.NOT_RAW: (
        "an output cannot be left in integers",
        "A layer in floats comes last. End the model before it with --outputs.",
    ),
    codes.BLOCKS_STRIP: (
        "a node stands between a Quantize or Dequantize and the model's edge",
        "`strip` moves them through nodes that only move values. End the model before this node "
        "with --outputs.",
    ),
    CRASH: (
        "the compiler crashes or hangs",
        "`npufit reduce` finds the node. NPUFIT_TIMEOUT limits the time.",
    ),
}


def explain(code: str | None = None) -> ExplainResult:
    """What a finding's or a rule's code means; without a code, all of them."""
    known = {each.code: each for each in sorted(_explanations(), key=lambda each: each.code)}
    if code is None:
        return ExplainResult(True, tuple(known.values()))
    if code.upper() not in known:
        raise NpufitError(f"there is no code {code!r}. `npufit explain` lists them.")
    return ExplainResult(True, (known[code.upper()],))


def _explanations() -> list[Explanation]:
    found = [Explanation(code, "finding", *texts) for code, texts in _FINDINGS.items()]
    for name, measure in MEASURES.items():
        text = f"A profile bounds it as the measure `{name}`."
        text += f" To avoid it, {measure.advice}." if measure.advice else f" {_CHANGE_THE_MODEL}"
        found.append(
            Explanation(measure.code, "finding", f"{measure.label} is out of bounds", text)
        )
    for name, pattern in PATTERNS.items():
        text = f"A profile names it as the pattern `{name}`."
        text += (
            f" To avoid it, {pattern.advice}." if pattern.advice else " `fix` has a rule for it."
        )
        found.append(Explanation(pattern.code, "finding", pattern.summary, text))
    text = "Only `build` can: the setting is not part of an ONNX file. See `npu_on_request`."
    found.append(Explanation(REQUEST, "exact rule", f"as a profile lists: {ASKS}", text))
    text = (
        "ATen nodes, operators with a registered expansion, TensorFlow's ExtractImagePatches and "
        "the identity Conv that tf2onnx makes of it, for every target. Patches become two Gathers."
    )
    found.append(Explanation(WRITTEN_OUT, "exact rule", f"on import: {WRITES_OUT}", text))
    text = (
        "Only `build` can. The compiled file has an input or an output in float32, or at rank 4. "
        "The values and their order stay, and the manifest's `parts` have the file's own shapes "
        "and types."
    )
    found.append(Explanation(AT_EDGES, "exact rule", f"at an input or output: {ADAPTS}", text))
    for each in (*all_rules(), keep_apart, prelu_by_convolutions):
        summary = f"{', '.join(each.operators) or 'any operator'}: {each.description}"
        found.append(
            Explanation(
                each.code,
                "exact rule" if each.exact else "approximate rule",
                summary,
                each.explanation,
            )
        )
    return found
