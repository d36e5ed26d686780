"""Exports trained classifiers, each with 64 samples to calibrate on and 200 others to judge on.

    python benchmarks/accuracy/make.py FOLDER PHOTOS SENTENCES [NAME ...]

PHOTOS is a clone of EliSchwartz/imagenet-sample-images. SENTENCES is data/SST2/dev.tsv of
clairett/pytorch-sentiment-classification. It needs torch, timm and transformers.
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image, ImageOps

CALIBRATED, JUDGED, TOKENS = 64, 200, 48
MODELS = {
    "mobilenetv3": "timm/mobilenetv3_large_100.ra_in1k",
    "efficientnet": "timm/efficientnet_b0.ra_in1k",
    "deit": "timm/deit_tiny_patch16_224.fb_in1k",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}


def chosen(items):
    return [
        items[i] for i in np.random.default_rng(0).permutation(len(items))[: CALIBRATED + JUDGED]
    ]


def for_photographs(name, folder):
    model = timm.create_model(name.removeprefix("timm/"), True)
    settings = model.pretrained_cfg
    size = settings["input_size"][1:]
    files = chosen(sorted(Path(folder).glob("n*.JPEG")))
    pixels = np.stack([ImageOps.fit(Image.open(file).convert("RGB"), size) for file in files])
    values = (pixels / 255 - settings["mean"]) / settings["std"]
    return model, {"x": values.transpose(0, 3, 1, 2).astype(np.float32, order="C")}


def for_sentences(name, file):
    lines = chosen([line.split("\t")[0] for line in Path(file).read_text().splitlines()])
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        lines, padding="max_length", max_length=TOKENS, truncation=True, return_tensors="np"
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return model, {key: tokens[key] for key in ("input_ids", "attention_mask")}


def main(folder, photos, sentences, *names):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for short in names or MODELS:
        name, stem = MODELS.get(short, short), Path(folder, short.split("/")[-1].split(".")[0])
        is_visual = name.startswith("timm/")
        model, arrays = (
            for_photographs(name, photos) if is_visual else for_sentences(name, sentences)
        )
        first = {key: torch.tensor(array[:1]) for key, array in arrays.items()}
        torch.onnx.export(model.eval(), (), f"{stem}.onnx", kwargs=first)
        np.savez(f"{stem}-calibration.npz", **{k: a[:CALIBRATED] for k, a in arrays.items()})
        np.savez(f"{stem}-test.npz", **{k: a[CALIBRATED:] for k, a in arrays.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
