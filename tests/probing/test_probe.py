import onnx
import pytest

import npufit
from npufit.backends.worker import Worker
from npufit.probing.case import make_model
from npufit.probing.explain import Record, explain
from npufit.probing.families import all_families
from npufit.profiles.load import load_profile
from npufit.profiles.schema import Limit
from npufit.profiles.write import profile_text

# No compiler gets to see these: they fold away or are inlined, or they have no fixed shapes,
# no repeatable answer, or no numbers to work on.
NOT_PROBED = """
    Constant ConstantOfShape CastLike Dropout Identity Range Shape Size
    BlackmanWindow HammingWindow HannWindow MelWeightMatrix
    GroupNormalization Scatter Upsample
    Compress NonMaxSuppression NonZero Unique If Loop Scan
    Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike
    Optional OptionalGetElement OptionalHasElement ConcatFromSequence SequenceAt SequenceConstruct
    SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap SplitToSequence
    StringNormalizer TfIdfVectorizer
"""


def test_every_standard_operator_has_a_probe():
    schemas = onnx.defs.get_all_schemas_with_history()
    standard = {s.name for s in schemas if not s.domain and s.since_version <= 19}
    assert standard - {family.operator for family in all_families()} == set(NOT_PROBED.split())


def test_a_case_is_a_valid_model_alone_and_between_convs():
    (family,) = [other for other in all_families() if other.operator == "Atan"]
    graphs = [make_model(case)[0].graph for case in family.first]
    assert [[node.op_type for node in graph] for graph in graphs] == [
        ["Conv", "Atan", "Conv"],
        ["Atan"],
    ]


def test_verdicts_are_explained_by_the_fewest_conditions():
    records = [
        Record({"rank": rank, "mode": mode}, "cpu" if mode == "cubic" else "npu")
        for rank in (3, 4)
        for mode in ("linear", "cubic")
    ]
    assert explain(records, ["rank", "mode"]) == [
        Limit(when={"mode": ["cubic"]}, verdict="cpu", evidence="measured")
    ]


@pytest.mark.rknn
def test_it_measures_bisects_and_resumes(tmp_path, monkeypatch):
    mistaken = tmp_path / "mistaken.toml"
    mistaken.write_text(
        'format = 1\ninherits = "rk3588"\n[operators]\nAtan = "npu"\nMaxPool = "cpu"\nRelu = "npu"'
    )
    heir = tmp_path / "heir.toml"
    heir.write_text('format = 1\ninherits = "mistaken.toml"')
    operators = ["Atan", "MaxPool", "Relu"]
    result = npufit.probe(heir, tmp_path / "measured.toml", operators=operators)
    assert result.changed == ("Atan", "MaxPool")
    measured, shipped = load_profile(result.output), load_profile("rk3588")
    assert (measured.operators, measured.limits) == (shipped.operators, shipped.limits)
    assert [limit.max for limit in measured.limits["MaxPool"] if limit.max] == [7, 1]

    monkeypatch.setattr(Worker, "__init__", None)
    again = npufit.probe(heir, tmp_path / "again.toml", operators=operators)
    assert again.output.read_text() == result.output.read_text()


@pytest.mark.rknn
def test_a_timeout_is_unknown_and_is_measured_the_next_time(tmp_path, monkeypatch):
    call, shipped = Worker.call, load_profile("rk3588")
    npufit.probe("rk3588", tmp_path / "first.toml", operators=["Relu"])

    def impatient(job, method, **arguments):
        job._timeout = 1e-6 if method == "build" else 60
        call(job, method, **arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Worker, "call", impatient)
        result = npufit.probe("rk3588", tmp_path / "busy.toml", operators=["MaxPool", "Relu"])
    busy = load_profile(result.output)
    assert (busy.operators["MaxPool"], busy.operators["Relu"]) == ("unknown", "npu")
    assert busy.limits == shipped.limits
    assert npufit.probe("rk3588", tmp_path / "again.toml", operators=["MaxPool"]).changed == ()


@pytest.mark.rknn
def test_an_unknown_operator_is_a_mistake_and_nothing_is_written(cli, tmp_path):
    outcome = cli("probe", "--target", "rk3588", "--operators", "Rleu", "-o", tmp_path / "p.toml")
    assert (outcome.status, list(tmp_path.iterdir())) == (2, [])
    assert "Did you mean 'Relu'" in outcome.err


@pytest.mark.rknn
@pytest.mark.slow
def test_a_cache_that_cannot_be_written_is_no_fault(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NPUFIT_CACHE", str(tmp_path / "file" / "cache"))
    assert npufit.probe("rk3588", tmp_path / "p.toml", operators=["Relu"]).changed == ()


@pytest.mark.usefixtures("no_toolkit")
def test_it_needs_the_toolchain(cli, tmp_path):
    outcome = cli("probe", "--target", "rk3588", "-o", tmp_path / "p.toml")
    assert outcome.status == 2
    assert "npufit sdk install rknn" in outcome.err
    assert "--no-compiler" not in outcome.err


def test_a_written_profile_reads_back_with_a_limit_a_line(tmp_path):
    shipped = load_profile("rk3588")
    header = shipped.model_dump(exclude={"operators", "limits"}, exclude_none=True)
    header["description"] = 'a "quoted" 芯片 \x7f\N{ROCKET}'
    operators = shipped.operators | {"com.example.Fused": "npu"}
    text = profile_text(header, operators, shipped.limits)
    (tmp_path / "p.toml").write_text(text, encoding="utf-8")
    changes = {"description": header["description"], "operators": operators}
    assert load_profile(tmp_path / "p.toml") == shipped.model_copy(update=changes)
    rows = [line for line in text.splitlines() if "verdict" in line]
    assert len(rows) == sum(map(len, shipped.limits.values()))
