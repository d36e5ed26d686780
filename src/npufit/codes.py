"""The one registry of codes, with what `npufit explain` says of each.

NF0xx are about a whole model, NF1xx come from profiles and NF2xx from compilers. Rules have NF5xx
and up. A rule, a measure or a pattern is registered where it is defined; the other codes are here.
"""

from npufit.listings import CodeKind, Explanation

REGISTRY: dict[str, Explanation] = {}
CHANGE_THE_MODEL = (
    "If no rule helps, use another operator when you export, or end the model before it with "
    "--outputs and do the rest in your program."
)


def register(code: str, summary: str, text: str, kind: CodeKind = "finding") -> str:
    if code in REGISTRY:
        raise ValueError(f"the code {code} is taken, by {REGISTRY[code].summary!r}")
    REGISTRY[code] = Explanation(code, kind, summary, text)
    return code


def can_be_disabled(code: str) -> bool:
    """Whether it is a rule, or a finding that asks for one."""
    return not code.startswith(("NF0", "NF2"))


NEWER_OPSET = register(
    "NF001",
    "the opset is newer than the target takes",
    "`fix` and `build` convert the model, and expand the operators that the older opset lacks.",
)
NOT_CONVERTIBLE = register(
    "NF002",
    "a node has no equivalent form at the target's opset",
    "The model keeps its opset, and no rule runs. Export it at the target's opset.",
)
SYMBOLIC_BATCH = register(
    "NF003",
    "the batch is symbolic",
    "The target takes fixed shapes. `fix` and `build` set the batch to 1, or as --shape says.",
)
FITTED_DIFFERS = register(
    "NF004",
    "the fitted model differs from the original",
    "Nothing is written. Unless --tolerance is below rounding, this is a fault of npufit's.",
)
COMPILED_DIFFERS = register(
    "NF005",
    "the built model differs from the original",
    "The compiler changed the function, or the precision is too low for this model. `npufit "
    "diff --target` names the layer, and `npufit reduce` cuts it out for the vendor.",
)
BLOCKS_STRIP = register(
    "NF006",
    "a node stands between a Quantize or Dequantize and the model's edge",
    "`strip` moves them through nodes that only move values. End the model before this node "
    "with --outputs.",
)
OVER_BUDGET = register(
    "NF007",
    "the int8 model is over its accuracy budget",
    "The finding names the layers whose rounding harms the outputs most. Calibrate on more "
    "real samples, end the model before them with --outputs, or build in a float precision.",
)
PLACE_NOT_MET = register(
    "NF008",
    "a node cannot run on the device that was requested for it",
    "It and its colocation group run on the CPU. The finding's first node is the one that "
    "forces this. With --strict-placement the build fails instead.",
)
NOT_ONNX = register(
    "NF009",
    "the operator is not a standard ONNX operator",
    "`fix` and `build` write it out in standard operators.",
)
OWN_PART = register(
    "NF010",
    "these nodes run in a CPU part",
    "The chip refuses them or gets them wrong, or its precision is too low for them, as for a "
    "count in a state. The answers are right, but each part costs a round trip between the "
    "devices. To avoid that, change these layers in the model.",
)
# By the verdict.
OPERATOR_CODES = {
    "cpu": register(
        "NF101",
        "the operator runs on the CPU",
        f"Each CPU layer costs a round trip of its tensors. {CHANGE_THE_MODEL}",
    ),
    "refused": register("NF102", "the operator does not build", CHANGE_THE_MODEL),
    "unknown": register(
        "NF103",
        "nobody has measured the operator",
        "`check --compiler` asks the compiler about this model.",
    ),
    "wrong": register("NF104", "the operator builds with wrong answers", CHANGE_THE_MODEL),
}
OVERFLOW = register(
    "NF160",
    "a tensor passes 65,504, where fp16 ends",
    "The simulator hides this, and a chip gives infinity. Scale the values down before this "
    "node. `check` looks for it with --inputs, or where the model has a square, an Exp or "
    "very large weights.",
)
LOST_FLOOR = register(
    "NF190",
    "an epsilon or a floor is too small for fp16",
    "Numbers under 6e-8 are zero in fp16, so silence or padding is divided by zero, or reaches "
    "a Log as zero. `fix` and `build` write an equal form that stays in range.",
)
HUGE_FILL = register(
    "NF191",
    "a mask's fill is too large for fp16",
    "It becomes infinite, and zero times infinity is NaN. Before a Softmax, `fix` and `build` "
    "write an equal form. Elsewhere, export the model with a fill such as -10,000.",
)
AT_AN_EDGE = register(
    "NF192",
    "the answer is wrong on an edge sample",
    "npufit makes samples of its own, such as silence and padding. On one, the answer differs "
    "from the original's, and no equal form helps. `build` also tries a CPU part. If you give "
    "such a sample with --inputs, `npufit diff --target` names the layer.",
)
WIDE_FILL = register(
    "NF193",
    "a mask's fill sets the range of the scores in int8",
    "The scores then share a few of the 256 steps. `build` puts a fill just below the scores in "
    "its place. If it cannot, export the model with a fill such as -30.",
)
OFF_THE_GRID = register(
    "NF194",
    "the weights of a box's bins lie between int8's steps",
    "Each box would move by a part of a bin. `build` writes an equal form that int8 holds.",
)
CPU_LAYER = register(
    "NF201",
    "the compiler puts a layer on the CPU",
    f"It gives no reason, and the profile knows none. {CHANGE_THE_MODEL}",
)
REFUSAL = register(
    "NF202",
    "the compiler stops with an error",
    "The finding quotes its last message, and the profile knows no cause. `npufit reduce` "
    "finds the node; another --toolkit may build it.",
)
ERROR_LINE = register(
    "NF203",
    "the compiler logs an error and goes on",
    "Such a build can simulate well and fail on the chip, so it counts as refused.",
)
CRASH = register(
    "NF204",
    "the compiler crashes or hangs",
    "`npufit reduce` finds the node. NPUFIT_TIMEOUT limits the time.",
)
NOT_RAW = register(
    "NF205",
    "an output cannot be left in integers",
    "A layer in floats comes last. End the model before it with --outputs.",
)
