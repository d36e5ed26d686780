"""The figures in both READMEs are those of docs/benchmarks.md."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def section(page, title):
    text = (ROOT / page).read_text(encoding="utf-8")
    return text.split(f"\n## {title}\n")[1].split("\n## ")[0]


def numbers(text):
    """Without those in names, such as ResNet-50 and int8."""
    return [float(word) for word in re.findall(r"(?<![\w.-])\d+(?:\.\d+)?", text, re.ASCII)]


def after(title, words):
    """The numbers in that section of the benchmarks, from these words on."""
    text = " ".join(section("docs/benchmarks.md", title).split())
    return numbers(text[text.index(words) + len(words) :])


def in_the_zoo():
    compiler = after("Whole networks", "| the compiler alone |")[1]
    ours = after("Whole networks", "| npufit |")[1]
    return [after("Whole networks", "are for the other")[0], compiler, ours]


def of_random_operators():
    rows = ("draws", "| nothing |", "| `npufit fix` |", "| `npufit fix --approximate` |")
    return [after("Random operators on the NPU", row)[0] for row in rows]


def in_int8():
    return after("int8 on the CPU", "`quantize` takes ResNet-50")[:4]


def on_an_npu():
    gain, on_the_npu, count = after("Speed on an NPU", "| Geometric mean |")[:3]
    return [count, gain, on_the_npu]


def when_tuned():
    rows = ("with PRelu |", "| MobileNetV2 |", "| EfficientNet-B0 |")
    over_the_faster_engine = [min(after("Speed on a CPU", row)[:2]) for row in rows]
    return [min(over_the_faster_engine), max(over_the_faster_engine)]


def of_the_verdict():
    """The table has percentages, in fp16 and in int8. The README counts both together."""
    totals = after("The verdict", "| Verdict |")[:4]

    def caught_and_refused(row):
        shares = after("The verdict", row)[:4]
        counts = [round(total * share / 100) for total, share in zip(totals, shares, strict=True)]
        return sum(counts[::2]), sum(counts[1::2])

    caught, refused = caught_and_refused("| npufit |")
    ours = [sum(totals[::2]), caught, sum(totals[1::2]), refused]
    return [*ours, 0.99, *caught_and_refused("| cosine above 0.99 |")]


def of_diff():
    title = "Naming the wrong layer"
    rows = ("MobileFaceNet's shape, random weights |", "a small transformer, random weights |")
    return [after(title, "Named, of")[0], min(min(after(title, row)[:3]) for row in rows)]


@pytest.mark.parametrize(
    ("page", "title"), [("README.md", "Figures"), ("README.zh.md", "实测数据")]
)
def test_each_number(page, title):
    figures = (
        list,
        in_the_zoo,
        of_random_operators,
        in_int8,
        on_an_npu,
        when_tuned,
        of_the_verdict,
        of_diff,
    )
    bullets = section(page, title).split("\n- ")[1:]
    assert [numbers(bullet) for bullet in bullets] == [figure() for figure in figures]


@pytest.mark.parametrize(
    "model", ["ResNet-50", "DINOv2-small", "encoder", "wav2vec2-base", "DETR ResNet-50"]
)
def test_the_pretrained_models_have_no_cpu_layer(model):
    assert after("Pretrained models", f"{model} |")[1] == 0
