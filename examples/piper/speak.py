"""Speaks a text with a piper voice that npufit has built, or writes samples to build it with."""

import argparse
import json
import wave
from pathlib import Path

import numpy as np
from piper.phoneme_ids import phonemes_to_ids
from piper.phonemize_espeak import EspeakPhonemizer

import npufit


def sentences(text, config):
    """The model's inputs for each sentence."""
    scales = [config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    for phonemes in EspeakPhonemizer().phonemize(config["espeak"]["voice"], text):
        ids = phonemes_to_ids(phonemes, config["phoneme_id_map"])
        yield {"input": [ids], "input_lengths": [len(ids)], "scales": np.float32(scales)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the voice's .onnx.json")
    parser.add_argument("text")
    parser.add_argument("--bundle", help="without it, the output is a folder of samples")
    parser.add_argument("-o", "--output", type=Path, required=True)
    options = parser.parse_args()
    config = json.loads(options.config.read_text(encoding="utf-8"))

    if not options.bundle:
        options.output.mkdir(exist_ok=True)
        for number, inputs in enumerate(sentences(options.text, config)):
            np.savez(options.output / f"{number}.npz", **inputs)
        return

    with npufit.load(options.bundle) as voice, wave.open(str(options.output), "wb") as file:
        file.setparams((1, 2, config["audio"]["sample_rate"], 0, "NONE", ""))
        for inputs in sentences(options.text, config):
            sound = voice.run(inputs)["output"]
            file.writeframes((sound.clip(-1, 1) * 32767).astype("<i2").tobytes())


if __name__ == "__main__":
    main()
