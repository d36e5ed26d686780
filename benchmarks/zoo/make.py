"""Exports the zoo into FOLDER, in turn with each of PyTorch's exporters, with eight samples each.

It needs torch, torchvision, timm, transformers, onnxscript and onnxruntime, and not npufit.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from architectures import ARCHITECTURES, TOKENS

SAMPLES, LENGTH = 8, 32


def samples_of(kind):
    random = np.random.default_rng(0)
    if kind != TOKENS:
        return {"x": random.standard_normal((SAMPLES, *kind), np.float32)}
    mask = np.arange(LENGTH) < random.integers(8, LENGTH + 1, (SAMPLES, 1, 1))
    ids = np.where(mask, random.integers(3, 512, mask.shape), 1)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


@torch.no_grad()
def settle(model, samples):
    """Gives it the statistics of a trained one, where a fresh one has zeros that hide layers."""
    for weight in model.parameters():
        if weight.numel() > 1 and weight.std() == 0:
            weight.copy_(
                weight.clamp(min=0.2 * (weight.abs().max() > 0)) + torch.randn_like(weight) * 0.02
            )
    model.eval()
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for weight in norms:
        weight.train().momentum = 1.0
    if norms:
        model(torch.randn(32, *samples["x"].shape[2:]))
    return model.eval()


def export(model, samples, path, dynamo):
    arguments = tuple(torch.from_numpy(sample[0]) for sample in samples.values())
    options = {"input_names": list(samples), "external_data": False, "verbose": False}
    try:
        torch.onnx.export(model, arguments, path, dynamo=dynamo, **options)
        onnxruntime.InferenceSession(path)  # an exporter may write an invalid model
    except Exception as error:
        print(f"{path.stem} does not export with dynamo={dynamo}: {str(error)[:100]}", flush=True)
        return False
    return True


def main(folder, *only):
    for number, (name, (make, kind)) in enumerate(ARCHITECTURES.items()):
        path = Path(folder, "aside" if number % 3 == 2 else "work", f"{name}.onnx")
        if path.exists() or (only and name not in only):
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        samples = samples_of(kind)
        model = settle(make(), samples)
        # The other exporter serves where one fails.
        if not any(
            export(model, samples, path, dynamo) for dynamo in (number % 2 == 0, number % 2 == 1)
        ):
            continue
        np.savez(path.with_suffix(".npz"), **samples)


if __name__ == "__main__":
    main(*sys.argv[1:])
