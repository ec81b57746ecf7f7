"""What users would run otherwise. Each returns its rate. Models get ready tensors, so loading is free for them."""

import io
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TEACHER, STUDENT = "vit_base_patch14_dinov2", "deit_small_patch16_224"
TAPS = [3, 5, 7, 11]


def rate(work: Callable[[], Any], items: int, repeats: int) -> float:
    """Items a second, after one call to warm up."""
    wait = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None
    work()
    wait()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return items * repeats / (time.perf_counter() - started)


def _autocast() -> Any:
    from gkd_offline.devices.runtime import autocast

    return autocast(DEVICE, "auto")


def _vit(name: str, size: int, patch: int) -> Any:
    return timm.create_model(name, img_size=size, patch_size=patch, num_classes=0).to(DEVICE)


def _training(model: nn.Module, loss: Callable[[], Tensor]) -> Callable[[], None]:
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4)
    scaler = torch.GradScaler(DEVICE.type, enabled=DEVICE.type == "cuda")

    def step() -> None:
        with _autocast():
            value = loss()
        scaler.scale(value).backward()
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()

    return step


def matrix_peak(side: int | None) -> float:
    """GFLOP/s of a large product in the training precision."""
    side = side or (8192 if DEVICE.type == "cuda" else 3072)
    with _autocast():
        matrix = torch.randn(side, 8, device=DEVICE) @ torch.randn(8, side, device=DEVICE)
    return max(rate(lambda: matrix @ matrix, 1, 5) for _ in range(3)) * 2 * side**3 / 1e9


def official_step(size: int, patch: int, batch: int, steps: int, tuned: bool = False) -> float:
    """The paper's step, written anew on stock timm: a live teacher and two whole student passes.

    `tuned` adds our allocator settings and, in bf16 on a CPU, our attention.
    """
    from gkd_offline.devices.allocator import keep_freed_memory
    from gkd_offline.devices.attention import fastest_attention

    if tuned:
        keep_freed_memory()
    teacher, student = _vit(TEACHER, size, patch).eval(), _vit(STUDENT, size, patch)
    heads = nn.ModuleList(nn.Sequential(nn.LayerNorm(384), nn.Linear(384, 768)) for _ in range(6)).to(DEVICE)
    images = torch.randn(batch, 3, size, size, device=DEVICE)
    kept = torch.rand(batch, (size // patch) ** 2, 1, device=DEVICE) < 0.5
    kept[batch // 2 :] = True

    def head(number: int, tokens: Tensor, keys: Tensor) -> Tensor:
        return (heads[2 * number](tokens) @ keys.mT).softmax(-1) @ heads[2 * number + 1](tokens)

    def loss() -> Tensor:
        with fastest_attention(DEVICE) if tuned else nullcontext():
            with torch.no_grad():
                target = teacher.forward_features(images)
            full = student.forward_features(images)
            with student.patch_embed.register_forward_hook(lambda _, __, embedded: embedded * kept):
                masked = student.forward_features(images)
        cls = head(0, full[:, :1], target[:, :1])
        feat = torch.cat([cls, head(1, full[:, 1:], target[:, 1:])], 1)
        mask = head(2, masked[:, 1:], target[:, 1:])
        return F.mse_loss(cls, target[:, :1]) + F.mse_loss(feat, target) + F.mse_loss(mask, target[:, 1:])

    return rate(_training(nn.ModuleList([student, heads]), loss), batch, steps)


@torch.no_grad()
def bare_teacher(size: int, patch: int, batch: int, steps: int) -> float:
    teacher, images = _vit(TEACHER, size, patch).eval(), torch.randn(batch, 3, size, size, device=DEVICE)
    with _autocast():
        return rate(lambda: teacher.forward_features(images), batch, steps)


def transformers_training(labels_folder: str, classes: int, size: int, batch: int, steps: int) -> float:
    from benchmarks.reference import TransformersHead
    from gkd_offline.heads.mask2former.loss import point_count

    encoder = _vit(STUDENT, size, 16).eval().requires_grad_(False)
    head = TransformersHead(384, classes, point_count(size**2)).to(DEVICE)
    files = sorted(Path(labels_folder).iterdir())[:batch]
    labels = torch.from_numpy(np.stack([np.asarray(Image.open(file))[:, size // 2 :][:, :size] for file in files])).to(
        DEVICE
    )
    images = torch.randn(batch, 3, size, size, device=DEVICE)

    def loss() -> Tensor:
        maps = encoder.forward_intermediates(images, TAPS, intermediates_only=True)
        return torch.stack(list(head.losses(maps, labels).values())).sum()

    return rate(_training(head, loss), batch, steps)


@torch.no_grad()
def transformers_inference(classes: int, size: int, images: int) -> float:
    """Images twice as wide as high, in our three windows. As we do, it mixes the masks before it upsamples."""
    from benchmarks.reference import TransformersHead

    encoder, head = _vit(STUDENT, size, 16).eval(), TransformersHead(384, classes).to(DEVICE).eval()
    image = torch.randn(1, 3, size, 2 * size, device=DEVICE)
    columns = [slice(left, left + size) for left in (0, round(size * 2 / 3), size)]
    passes = [columns] if DEVICE.type == "cuda" else [[window] for window in columns]

    def segment() -> None:
        total = image.new_zeros(classes, size, 2 * size)
        for windows in passes:
            pixels = torch.cat([image[..., window] for window in windows])
            logits, masks = head(encoder.forward_intermediates(pixels, TAPS, intermediates_only=True))
            mixed = torch.einsum("bqk,bqhw->bkhw", logits[-1].softmax(-1)[..., :-1], masks[-1].sigmoid())
            for window, scores in zip(windows, F.interpolate(mixed.float(), size, mode="bilinear"), strict=True):
                total[..., window] += scores
        total.argmax(0).cpu()

    with _autocast():
        return rate(segment, 1, images)


def _decoded(pixels: bytes, tokens: Any, scales: Any) -> Any:
    picture = torch.from_numpy(np.array(Image.open(io.BytesIO(pixels)))).permute(2, 0, 1)
    return picture, torch.from_numpy(tokens).float() * torch.from_numpy(scales)[:, None]


def our_reads(cache: str, passes: int) -> float:
    import gkd_offline

    torch.set_num_threads(1)
    records = gkd_offline.open_cache(cache)
    order = np.random.default_rng(0).permutation(len(records))
    return rate(lambda: sum(1 for index in order if records[index]), len(order), passes)


def zarr_reads(cache: str, passes: int) -> float:
    import zarr

    torch.set_num_threads(1)
    groups = [zarr.open_group(path, mode="r") for path in sorted(Path(cache).glob("shards/*.zarr"))]
    shards = [(g["pixels"], g["pixels_offsets"][:], g["tokens"], g["scales"]) for g in groups]
    rows = [(shard, row) for shard in shards for row in range(len(shard[1]) - 1)]
    order = np.random.default_rng(0).permutation(len(rows))

    def read() -> None:
        for (pixels, offsets, tokens, scales), row in (rows[index] for index in order):
            _decoded(pixels[offsets[row] : offsets[row + 1]].tobytes(), tokens[row], scales[row])

    return rate(read, len(order), passes)


def webdataset_reads(cache: str, passes: int) -> float:
    import webdataset

    torch.set_num_threads(1)
    tars = [str(path) for path in sorted(Path(cache).glob("shards/*.tar"))]
    samples = webdataset.WebDataset(tars, shardshuffle=100).shuffle(100)

    def read() -> int:
        arrays = (
            (s["pixels.jpg"], *(np.load(io.BytesIO(s[f"{key}.npy"])) for key in ("tokens", "scales"))) for s in samples
        )
        return sum(1 for parts in arrays if _decoded(*parts))

    return rate(read, read(), passes)
