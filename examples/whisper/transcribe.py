"""Transcribes up to 30 s of English speech with Whisper's encoder and decoder as bundles.

python transcribe.py ENCODER_BUNDLE DECODER_BUNDLE EXPORT_FOLDER clip.wav
"""

import sys
import wave

import numpy as np
from transformers import WhisperProcessor

import npufit

RATE, MAX_LENGTH = 16000, 64
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def features_of(path, processor):
    """From a WAV file of 16-bit samples."""
    with wave.open(path) as file:
        frames = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        sound = frames.reshape(-1, file.getnchannels()).mean(axis=1) / 32768
        times = np.arange(0, len(sound), file.getframerate() / RATE)
    sound = np.interp(times, np.arange(len(sound)), sound)
    return processor(sound, sampling_rate=RATE, return_tensors="np").input_features


def transcribe(encoder, decoder, features, tokenizer):
    encoded = encoder.run({"input_features": features})["last_hidden_state"]
    stream, tokens = decoder.stream(), tokenizer.convert_tokens_to_ids(PROMPT)
    # Only the first call needs the encoder's output. The stream keeps what it makes of it.
    inputs = {"input_ids": [tokens], "encoder_hidden_states": encoded}
    while len(tokens) <= MAX_LENGTH and tokens[-1] != tokenizer.eos_token_id:
        tokens = [*tokens, int(stream.run(inputs)["logits"][0, -1].argmax())]
        inputs = {"input_ids": [tokens[-1:]]}
    return tokens


if __name__ == "__main__":
    encoder_bundle, decoder_bundle, folder, clip = sys.argv[1:]
    processor = WhisperProcessor.from_pretrained(folder)
    with npufit.load(encoder_bundle) as encoder, npufit.load(decoder_bundle) as decoder:
        tokens = transcribe(encoder, decoder, features_of(clip, processor), processor.tokenizer)
    print(processor.decode(tokens, skip_special_tokens=True))
