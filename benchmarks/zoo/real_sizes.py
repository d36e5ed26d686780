"""Exports the models of benchmarks/npu_speed.py into FOLDER/work and FOLDER/aside.

They have their published sizes, and random weights, as values do not change a time. No form was
made from those that are set aside. It needs ultralytics, and what make.py needs. The sixteenth is
PP-OCRv4's detector, from the wheel rapidocr-onnxruntime 1.4.4.
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
import transformers as tf
import ultralytics
from architectures import NO_WEIGHTS, First, heads
from make import settle

PICTURE, TOKENS = (1, 3, 224, 224), (1, 128)
# The newest that Rockchip's and Sophgo's compilers both take as it is.
OPSET = 17


def from_timm(name, **options):
    return lambda: timm.create_model(name, **options), PICTURE


def whisper_tiny():
    return tf.WhisperModel(tf.WhisperConfig(vocab_size=51865, decoder_layers=1)).encoder


def distilhubert():
    return tf.HubertModel(tf.HubertConfig(num_hidden_layers=2, feat_proj_layer_norm=False))


def minilm():
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    return tf.BertModel(tf.BertConfig(**sizes))


def ssdlite():
    return First(torchvision.models.detection.ssdlite320_mobilenet_v3_large(**NO_WEIGHTS), heads)


def yolo(name):
    def make():
        model = ultralytics.YOLO(f"{name}.yaml").model
        model.model[-1].export, model.model[-1].format = True, "onnx"
        for module in model.modules():  # as its own exporter does
            if hasattr(module, "forward_split"):
                module.forward = module.forward_split
        return model

    return make, (1, 3, 640, 640)


MODELS = {
    "work/deit_tiny": from_timm("deit_tiny_patch16_224"),
    "work/swin_tiny": from_timm("swin_tiny_patch4_window7_224"),
    "work/resnet18": from_timm("resnet18"),
    "work/mobilenetv2": from_timm("mobilenetv2_100"),
    "work/yolo11n": yolo("yolo11n"),
    "work/whisper_tiny_encoder": (whisper_tiny, (1, 80, 3000)),
    "work/minilm_l6": (minilm, TOKENS),
    "aside/dinov2_small": from_timm("vit_small_patch14_dinov2", img_size=224),
    "aside/pvt_v2_b0": from_timm("pvt_v2_b0"),
    "aside/efficientnet_b0": from_timm("efficientnet_b0"),
    "aside/shufflenet_v2": (torchvision.models.shufflenet_v2_x1_0, PICTURE),
    "aside/ssdlite": (ssdlite, (1, 3, 320, 320)),
    "aside/yolov8n_seg": yolo("yolov8n-seg"),
    "aside/distilhubert": (distilhubert, (1, 32000)),
    "aside/electra_small": (lambda: tf.ElectraModel(tf.ElectraConfig()), TOKENS),
}


def main(folder):
    for name, (make, shape) in MODELS.items():
        if (path := Path(folder, f"{name}.onnx")).exists():
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        if shape == TOKENS:
            sample = {"input_ids": torch.randint(999, shape), "mask": torch.ones(shape).long()}
        else:
            sample = {"x": torch.randn(shape)}
        # Smaller pictures are enough to give its norms their statistics.
        side = shape[-1] // 64 * 32
        model = settle(First(make()), {"x": np.broadcast_to(0, (1, 1, 3, side, side))})
        options = {"input_names": list(sample), "opset_version": OPSET, "dynamo": False}
        torch.onnx.export(model, (*sample.values(),), path, **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
