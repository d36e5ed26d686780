"""Continues a text with a decoder's bundle, always choosing the likeliest token.

python generate.py BUNDLE TOKENIZER_FOLDER "The text so far"
"""

import sys

import numpy as np
from transformers import AutoTokenizer

import npufit

NEW_TOKENS = 32


def generate(model, prompt, count=NEW_TOKENS):
    stream, names = model.stream(), {spec.name for spec in model.inputs}
    tokens, past = list(prompt), 0
    for _ in range(count):
        # The first call holds the whole prompt, and each later one the last token.
        inputs = {
            "input_ids": [tokens[past:]],
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": [range(past, len(tokens))],
        }
        logits = stream.run({name: inputs[name] for name in names})["logits"]
        past = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


if __name__ == "__main__":
    bundle, folder, text = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with npufit.load(bundle) as model:
        print(tokenizer.decode(generate(model, tokenizer.encode(text))))
