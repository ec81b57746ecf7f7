"""The peer, which a user would train instead of distilling: segmentation_models.pytorch's FPN on timm's ResNet-18."""

from pathlib import Path

import numpy as np
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchvision import tv_tensors
from torchvision.transforms import v2

from gkd_offline.devices.runtime import DTYPES, autocast, pick_precision

SIDE, STEPS, BATCH, IGNORE = 224, 900, 6, 255
STRIDE = 32
NORMALISE = v2.Normalize([123.675, 116.28, 103.53], [58.395, 57.12, 57.375])
AUGMENT = v2.Compose(
    [
        v2.RandomResize(round(0.75 * SIDE), round(1.75 * SIDE)),
        v2.RandomCrop(SIDE, pad_if_needed=True, fill={tv_tensors.Mask: IGNORE, "others": 114}),
        v2.RandomHorizontalFlip(),
        v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
    ]
)


def make_peer(classes: int, pretrained: bool) -> nn.Module:
    model = smp.FPN(
        "tu-resnet18",
        encoder_weights=True if pretrained else None,
        decoder_pyramid_channels=128,
        decoder_segmentation_channels=64,
        classes=classes,
        upsampling=1,  # Scores are resized once, straight to the labels' size, as ours are.
    )
    return model.to(memory_format=torch.channels_last)


def read_frames(folder: Path) -> list[tuple[Image.Image, np.ndarray]]:
    paths = sorted((folder / "images").iterdir())
    return [(Image.open(p).convert("RGB"), np.array(Image.open(folder / "labels" / f"{p.stem}.png"))) for p in paths]


def train_peer(folder: Path, classes: int, seed: int, steps: int = STEPS) -> nn.Module:
    """One-cycle AdamW on scaled, flipped and jittered crops, with classes weighted by their share's inverse root."""
    torch.manual_seed(seed)
    frames, model = read_frames(folder), make_peer(classes, pretrained=True).train()
    counts = sum(np.bincount(labels.ravel(), minlength=IGNORE + 1)[:classes] for _, labels in frames)
    weights = torch.from_numpy(counts).clamp(min=1).rsqrt()
    decoder = [*model.decoder.parameters(), *model.segmentation_head.parameters()]
    optimiser = torch.optim.AdamW([{"params": model.encoder.parameters()}, {"params": decoder}])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, [3e-4, 3e-3], total_steps=steps)
    for _ in range(steps):
        chosen = (frames[index] for index in torch.randint(len(frames), (BATCH,)))
        crops = [AUGMENT(v2.functional.to_image(image), tv_tensors.Mask(labels)) for image, labels in chosen]
        pixels, labels = map(torch.stack, zip(*crops, strict=True))
        logits = F.interpolate(_scores(model, pixels), (SIDE, SIDE), mode="bilinear")
        F.cross_entropy(logits, labels.long(), weights, ignore_index=IGNORE).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    return model.eval()


def ready_for_inference(model: nn.Module) -> None:
    """Its kernels are cast once, and not at each pass, as our models' weights are."""
    for layer in model.to(memory_format=torch.channels_last).eval().modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(DTYPES[pick_precision("auto", layer.weight.device)])


def _scores(model: nn.Module, pixels: Tensor) -> Tensor:
    with autocast(pixels.device, "auto"):
        return model(NORMALISE(pixels.float()).contiguous(memory_format=torch.channels_last)).float()


@torch.no_grad()
def peer_scores(model: nn.Module, image: Image.Image) -> Tensor:
    """(K, h, w) scores of a frame that is seen whole, 224 px high."""
    width = round(image.width * SIDE / image.height / STRIDE) * STRIDE
    pixels = torch.from_numpy(np.array(image.resize((width, SIDE), Image.Resampling.BILINEAR))).permute(2, 0, 1)
    return _scores(model, pixels[None])[0]
