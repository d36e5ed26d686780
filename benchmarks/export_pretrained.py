"""Exports pretrained models as `torch.onnx.export` does by default.

    python benchmarks/export_pretrained.py FOLDER [NAME ...]

It needs torch, transformers, timm and onnxscript, and downloads from huggingface.co.
"""

import sys
from pathlib import Path

import timm
import torch
import transformers


def image(size):
    return {"pixel_values": torch.randn(1, 3, size, size)}


def tokens(name, length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer("a sample", padding="max_length", max_length=length, return_tensors="pt"))


def resnet():
    name = "microsoft/resnet-50"
    return transformers.AutoModelForImageClassification.from_pretrained(name), image(224)


def mobilenet():
    return timm.create_model("mobilenetv2_100.ra_in1k", True), {"x": torch.randn(1, 3, 224, 224)}


def efficientnet():
    return timm.create_model("efficientnet_b0.ra_in1k", True), {"x": torch.randn(1, 3, 224, 224)}


def dinov2():
    return transformers.AutoModel.from_pretrained("facebook/dinov2-small"), image(224)


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return transformers.AutoModel.from_pretrained(name), tokens(name, 128)


def whisper():
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny")
    return model.encoder, {"input_features": torch.randn(1, 80, 3000)}


def detr():
    name = "facebook/detr-resnet-50"
    return transformers.AutoModelForObjectDetection.from_pretrained(name), image(320)


def distilgpt2():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    return model, tokens(name, 32)


def wav2vec2():
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return model, {"input_values": torch.randn(1, 16000)}


_IMAGES = resnet, mobilenet, efficientnet, dinov2, detr
MODELS = {make.__name__: make for make in (*_IMAGES, minilm, whisper, distilgpt2, wav2vec2)}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or MODELS:
        if not (folder / f"{name}.onnx").exists():
            model, inputs = MODELS[name]()
            torch.onnx.export(model.eval(), (), folder / f"{name}.onnx", kwargs=inputs)
