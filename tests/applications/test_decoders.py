"""`--max-length`: a decoder's bundle and its streams."""

import json

import numpy as np
import onnx
import pytest

import npufit
from npufit.runtime.cache import CacheStream

from decoders import ENCODED, WIDTH, WORDS, by_hand, calls, decoder, merged, stacked

LENGTH, TO_THE_END = 10, (3, 1, 1, 2, 1, 1, 1)
ENCODER = {"encoder_hidden_states": [1, ENCODED, WIDTH]}


def assert_streams(path, bundle, given, tolerance=1e-4, wanted=None):
    with npufit.load(bundle) as model:
        stream = model.stream()
        for call, logits in zip(given, wanted or by_hand(path, given), strict=True):
            got = stream.run(call)
            assert (list(got), got["logits"].shape) == (["logits"], logits.shape)
            np.testing.assert_allclose(got["logits"], logits, atol=tolerance * logits.std())


def built(folder, model, target="cpu", **options):
    onnx.save(model, path := folder / "decoder.onnx")
    result = npufit.build(path, target, folder / "b", **{"max_length": LENGTH, **options})
    assert result.verified, result.findings
    return path, result


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return built(tmp_path_factory.mktemp("plain"), decoder(mask=True, positions=True))


@pytest.fixture(scope="module")
def crossed(tmp_path_factory):
    return built(tmp_path_factory.mktemp("merged"), merged(), shapes=ENCODER)


def test_prompts_and_single_tokens_up_to_the_last_slot(plain):
    path, result = plain
    assert (result.comparisons[-1].streamed, result.report.exists()) == (True, True)
    assert_streams(path, result.bundle, calls(path, TO_THE_END))


def test_a_step_gives_one_slot_of_the_cache(plain):
    (step,) = json.loads((plain[1].bundle / "manifest.json").read_text())["entries"]
    shapes = {spec["name"]: spec["shape"] for spec in (*step["inputs"], *step["outputs"])}
    assert (shapes["past_key_values.0.key"][2], shapes["present.0.key"][2]) == (LENGTH - 1, 1)


def test_two_streams_do_not_disturb_each_other(crossed):
    path, result = crossed
    first, second = calls(path, (2, 1, 1), seed=1), calls(path, (1, 1, 1), seed=2)
    with npufit.load(result.bundle) as model:
        one, other = model.stream(), model.stream()
        got = [(one.run(a), other.run(b)) for a, b in zip(first, second, strict=True)]
    for side, given in enumerate((first, second)):
        for step, logits in zip(got, by_hand(path, given), strict=True):
            np.testing.assert_allclose(step[side]["logits"], logits, atol=1e-3)


def test_a_refused_call_leaves_the_stream_as_it_was(plain):
    path, result = plain
    given, too_long = calls(path, (8, 2)), calls(path, (8, 3))[1]
    with npufit.load(result.bundle) as model:
        stream = model.stream()
        first = stream.run(given[0])["logits"]
        for call, says in (
            (too_long, "would pass its length of 10. Call reset"),
            (given[1] | {"attention_mask": np.ones((1, 2), int)}, r"takes shape \[1, 10\]"),
            ({"input_ids": [[1]]}, "is missing"),
            (given[1] | {"input_ids": [[1, WORDS]]}, "input 'input_ids' holds"),
        ):
            with pytest.raises(npufit.NpufitError, match=says):
                stream.run(call)
        last = stream.run(given[1])["logits"]
        stream.reset()
        np.testing.assert_array_equal(stream.run(given[0])["logits"], first)
    np.testing.assert_allclose(last, by_hand(path, given)[1], atol=1e-3)


def test_cross_attention_is_computed_once(crossed):
    """So only the first call needs the encoder's output, and none needs the flag."""
    path, result = crossed
    given = calls(path, (3, 1, 1, 1))
    short = [{"input_ids": step["input_ids"]} for step in given]
    short[0]["encoder_hidden_states"] = given[0]["encoder_hidden_states"]
    assert_streams(path, result.bundle, short, wanted=by_hand(path, given))


def test_a_false_flag_starts_again(crossed):
    path, result = crossed
    first, second = calls(path, (2, 1), seed=1), calls(path, (1, 1), seed=2)
    wanted = by_hand(path, first) + by_hand(path, second)
    assert_streams(path, result.bundle, first + second, wanted=wanted)


def test_run_takes_the_samples_as_calls(plain, cli, tmp_path):
    path, result = plain
    given = calls(path, (3, 1, 1))
    (tmp_path / "in").mkdir()
    for number, call in enumerate(given):
        np.savez(tmp_path / "in" / f"{number}.npz", **call)
    words = ("run", result.bundle, "--inputs", tmp_path / "in", "-o", tmp_path / "o.npz")
    assert cli(*words).status == 0
    logits, wanted = np.load(tmp_path / "o.npz")["logits"], np.hstack(by_hand(path, given))
    np.testing.assert_allclose(logits, wanted.reshape(5, 1, 1, WORDS), atol=1e-3)
    assert "--dump does not work" in cli(*words, "--dump", tmp_path / "dump").err


def test_verify_sees_a_cache_that_is_lost(crossed, monkeypatch):
    def forgetful(self, token, held, past, run=CacheStream._token):
        held["past_key_values.0.decoder.value"][:] = 0
        return run(self, token, held, past)

    assert npufit.verify(crossed[1].bundle).verified
    monkeypatch.setattr(CacheStream, "_token", forgetful)
    assert not npufit.verify(crossed[1].bundle).ok


@pytest.mark.slow
def test_bench_times_one_token(crossed):
    result = npufit.bench(crossed[1].bundle, seconds=0.01)
    assert (len(result.results), bool(result.layers)) == (1, True)
    assert result.results[0].note is None


@pytest.mark.slow
def test_a_stacked_cache_with_other_names(tmp_path):
    tokens = np.random.default_rng(0).integers(0, WORDS, (3, 6))
    np.save(tmp_path / "tokens.npy", tokens)
    options = {"state": {"memory": "grown"}, "inputs": tmp_path / "tokens.npy"}
    path, result = built(tmp_path, stacked(mask=True), **options)
    assert not any("seeded" in notice for notice in result.notices)
    assert_streams(path, result.bundle, calls(path, TO_THE_END))


@pytest.mark.slow
def test_with_a_constant(tmp_path):
    ending = "raw = MatMul(hidden, head) logits = Div(raw, heat)"
    path, result = built(tmp_path, decoder(", float heat", ending), constants={"heat": 0.5})
    given = calls(path, (2, 1, 1))
    whole = [step | {"heat": np.array(0.5, np.float32)} for step in given]
    assert_streams(path, result.bundle, [whole[0], *given[1:]], wanted=by_hand(path, whole))
    with npufit.load(result.bundle) as model, pytest.raises(npufit.NpufitError, match="pins it"):
        model.stream().run(given[0] | {"heat": 2.0})


@pytest.mark.slow
def test_a_prompt_is_refused_where_the_original_looks_ahead(tmp_path):
    path, result = built(tmp_path, decoder(causal=False))
    assert_streams(path, result.bundle, calls(path, (1, 1, 1)))
    with npufit.load(result.bundle) as model, pytest.raises(npufit.NpufitError, match="one token"):
        model.stream().run(calls(path, [3])[0])


@pytest.mark.rknn
def test_a_merged_decoder_on_the_npu(tmp_path):
    path, result = built(tmp_path, merged(), "rk3588", shapes=ENCODER)
    assert result.npu_share > 0.95
    assert_streams(path, result.bundle, calls(path, TO_THE_END), tolerance=0.05)


@pytest.mark.parametrize(
    ("model", "says"),
    [(decoder, "with --max-length N."), (merged, "--max-length N."), (stacked, "N and --state")],
)
def test_the_option_is_suggested(cli, save, model, says):
    outcome = cli("check", save(model()), "--target", "rk3588")
    assert (outcome.status, says in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("model", "words", "says"),
    [
        (decoder, ["1"], "2 or more"),
        (decoder, ["40"], "does not run with 40 tokens"),
        (decoder, ["8", "--tune", "5"], "--tune does not work with --max-length"),
        (decoder, ["8", "--shape", "ids=1,1"], "no input 'ids'"),
        (
            decoder,
            ["8", "--precision", "int8", "--target", "sm8650", "--no-compiler"],
            "real samples",
        ),
        (stacked, ["8"], "Name each pair with --state"),
        (stacked, ["8", "--state", "memory=grwn"], "no output 'grwn'"),
        (stacked, ["8", "--state", "memory=logits"], "Check each --state"),
        (merged, ["8"], "--shape encoder_hidden_states=1,N,32"),
    ],
)
def test_a_wrong_option(cli, save, tmp_path, model, words, says):
    build = ("build", save(model()), "--target", "cpu", "-o", tmp_path / "b")
    outcome = cli(*build, "--max-length", *words)
    assert (outcome.status, says in outcome.err) == (2, True), outcome.err


def test_diff_says_that_it_takes_no_decoders_bundle(save, tmp_path):
    bundle = npufit.build(path := save(decoder()), "cpu", tmp_path / "b", max_length=8).bundle
    with pytest.raises(npufit.NpufitError, match="is a decoder"):
        npufit.diff(path, bundle)
