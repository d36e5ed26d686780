import pytest

from npufit.report.groups import grouped_findings
from npufit.report.headline import headline
from npufit.results import Finding
from npufit.timings import Bench, BenchResult

from graphs import make

FUNCTIONS = "Abs Acos Asinh Atan Ceil Cos Cosh Floor Neg Round Sign Sin Sinh Softsign Tan".split()  # noqa: SIM905


@pytest.fixture
def many_findings(save):
    body = " ".join(
        f"[{name}{n}] {name}_{n} = {name}(t{n})" for name in FUNCTIONS for n in range(3)
    )
    outputs = ", ".join(f"float[1,8,4,4] {name}_{n}" for name in FUNCTIONS for n in range(3))
    starts = "t0 = Tanh(x) t1 = Tanh(t0) t2 = Tanh(t1)"
    return save(make(f"(float[1,8,4,4] x) => ({outputs})", f"{starts} {body}"))


@pytest.mark.parametrize("command", ["check", "fix", "build"])
def test_a_long_result_fits_on_a_screen(many_findings, tmp_path, cli, command):
    output = [] if command == "check" else ["--no-compiler", "-o", tmp_path / "out.onnx"]
    words = [command, many_findings, "--target", "rk3588", *output]
    short, whole = cli(*words), cli(*words, "--verbose")
    assert len(short.out.splitlines()) <= 35 < len(whole.out.splitlines())
    assert "--verbose shows everything" in short.out
    assert "--verbose shows everything" not in whole.out
    assert short.out.splitlines()[-1] == whole.out.splitlines()[-1]
    assert all(f"{name}0" in whole.out for name in ("Acos", "Tan"))


@pytest.mark.parametrize(("second", "close"), [(1.05, True), (1.5, False)])
def test_bench_says_when_its_winner_is_within_the_noise(second, close):
    times = {"a": 1.0, "b": second}
    rows = [Bench(name, "tvm", 0, 0, s, (0.9 * s, 1.1 * s)) for name, s in times.items()]
    line = headline(BenchResult(True, tuple(rows), None, (), ()))
    assert line == "The fastest is a (tvm)" + ", but b (tvm) is within its spread" * close + "."


def test_a_cpu_part_that_npufit_made_needs_no_fix():
    (finding,) = grouped_findings([Finding("NF010", "cpu", ("sum",), "it runs in a CPU part")])
    assert finding.fix.startswith("none is needed")
