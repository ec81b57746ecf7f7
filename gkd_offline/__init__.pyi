# Written from the settings classes by `python -m tests.stub`.
from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Literal

from gkd_offline.cache.reader import open_cache as open_cache
from gkd_offline.devices.allocator import keep_freed_memory as keep_freed_memory
from gkd_offline.encoders.encoder import Features as Features
from gkd_offline.errors import GkdError as GkdError
from gkd_offline.errors import Interrupted as Interrupted
from gkd_offline.evaluation.predictor import Predictor
from gkd_offline.heads.head import Head as Head
from gkd_offline.heads.head import Labels as Labels
from gkd_offline.losses.loss import Loss as Loss
from gkd_offline.losses.loss import Tokens as Tokens
from gkd_offline.settings.training import Operation as Operation
from gkd_offline.training.fit import fit as fit
from gkd_offline.training.method import Method as Method
from gkd_offline.training.run import RunInfo as RunInfo
from gkd_offline.training.sampler import Draw as Draw
from gkd_offline.training.schedule import Schedule as Schedule

__version__: str

def bench(
    *,
    size: str | PathLike[str],
    model: str | PathLike[str] | Sequence[str | PathLike[str]] = (),
    encoder: str | PathLike[str] | Callable[..., Any] | Sequence[str | PathLike[str] | Callable[..., Any]] = (),
    head: str | PathLike[str] | Callable[..., Any] | Sequence[str | PathLike[str] | Callable[..., Any]] = (),
    blocks: int | Sequence[int] = (),
    image_size: int | Sequence[int] = (),
    class_count: int = 19,
    budget: float | None = None,
    onnx: bool | None = None,
    int8: bool = False,
    threads: int | None = None,
    device: str | PathLike[str] | None = None,
    precision: Literal["auto", "fp16", "bf16", "fp32"] = "auto",
    code: str | PathLike[str] | Callable[..., Any] | Sequence[str | PathLike[str] | Callable[..., Any]] = (),
) -> dict[str, Any]:
    """Give models' parameters, bytes, and median time from a frame to its labels, in torch and onnxruntime.

    Args:
        size: The frames' size, as WxH.
        model: A gkd-segment run, or an ONNX file from export --size. Repeat for several.
        encoder: Time untrained models on this encoder. Repeat for several. Default without --model: three small ones.
        head: The untrained models' head. Repeat for several. Default: fast.
        blocks: The blocks that untrained ViTs keep. Repeat for several. Default: all.
        image_size: Short side at which frames are seen. Repeat for several. Default: a run's own; untrained, 140, 168 and 224.
        class_count: The untrained models' number of classes.
        budget: Say which models take at most this many milliseconds for a frame.
        onnx: Also export each model and time it in onnxruntime. Default: runs, if the export extra is installed.
        int8: Also time each model's int8 export.
        threads: CPU threads. Default: as many as torch uses.
        device: Where torch runs, such as cpu or cuda:1. Default: a GPU if there is one. onnxruntime runs on the CPU.
        precision: Arithmetic. auto: fp16 on CUDA, bf16 on a CPU that has it, else fp32.
        code: A class of your own that a stored model is built on, as FILE.py:Class. Nothing else is ever imported.
    """

def build_cache(
    *,
    teacher: str | PathLike[str],
    images: str | PathLike[str] | Sequence[str | PathLike[str]],
    out: str | PathLike[str] | None = None,
    spec: str | PathLike[str] | None = None,
    limit: int | None = None,
    disk_budget: int | str | None = None,
    skip_unreadable: bool = False,
    batch_size: int | None = None,
    workers: int | None = None,
    precision: Literal["auto", "fp16", "bf16", "fp32"] = "auto",
    window: int | None = None,
    views: int = 8,
    masked_views: int = 0,
    codec: Literal["int8", "fp16", "compact"] = "int8",
    error_budget: float = 0.018,
    format: Literal["zarr", "webdataset", "hdf5"] = "zarr",
    shard_records: int | None = None,
    size: int = 512,
    patch: int = 16,
    augment: Literal["paper", "crop", "none"] = "paper",
    pixels: Literal["jpeg", "png"] = "jpeg",
    resize: Literal["pinv", "bicubic"] = "pinv",
    mask_ratio: float = 0.5,
    seed: int = 0,
) -> dict[str, Any]:
    """Run a teacher over views of the images and store its tokens. Repeat it to resume or to grow.

    Args:
        teacher: A name such as dinov2_vitb14, a timm name, or local weights.
        images: A folder of images, a description, or KIND:FOLDER[:SPLIT]. Repeat for several.
        out: The cache's folder. Default: cache-TEACHER.
        spec: A named spec or a YAML file of these settings. Options override it.
        limit: Use only N images, from all over the folders. Raise it later to grow the cache.
        disk_budget: Pick the codec and views that fit this size, such as 500GB.
        skip_unreadable: Leave out unreadable images and record them, instead of stopping.
        batch_size: Most views in one teacher pass. Default: by the device and the view's size.
        workers: Loader workers. Default: by the cores and the memory.
        precision: Arithmetic. auto: fp16 on CUDA, bf16 on a CPU that has it, else fp32.
        window: Cut large images into windows of this side; 0 keeps them whole. Default: --size, for tiles and slides.
        views: Augmented views of each image. Raise it later to grow the cache.
        masked_views: Masks for each record, stored with the teacher's tokens under them.
        codec: How tokens are stored: about 8, 16 or 3 bits a value.
        error_budget: Largest relative squared error of a record, for the compact codec.
        format: The container.
        shard_records: Records in a shard. Default: about 128 MB of tokens.
        size: Side of a view, in pixels.
        patch: Side of a patch. The teacher's kernel is resized to it.
        augment: paper: crop, flip, RandAugment and erasing. crop: crop and flip. none: the whole image.
        pixels: How a view's pixels are stored. The teacher sees them as decoded.
        resize: How patch kernels are resized: pseudo-inverse, or the paper's bicubic.
        mask_ratio: Share of the patches that a mask hides.
        seed: Seed of everything random.
    """

def cache_info(cache: str | PathLike[str]) -> dict[str, Any]:
    """Describe a cache: its records, its size, its spec and whether it is complete.

    Args:
        cache: The cache's folder or URL.
    """

def check_data(
    data: str | PathLike[str],
    *,
    classes: str | PathLike[str] | None = None,
    ignore_label: int | None = None,
    class_map: str | PathLike[str] | None = None,
) -> dict[str, Any]:
    """Read every image and mask. Lists all problems and counts each class's pixels; `ok` tells the result.

    Args:
        data: A folder, a description, or KIND:FOLDER[:SPLIT].
        classes: The class file of a folder that has none. Default: the model's classes.
        ignore_label: The mask value that marks unlabelled pixels in your own folder. Default: 255.
        class_map: A YAML file of shared classes, each with the model's and the datasets' classes that count as it.
    """

def convert_cache(
    cache: str | PathLike[str],
    *,
    out: str | PathLike[str],
    format: Literal["zarr", "webdataset", "hdf5"] | None = None,
    codec: Literal["int8", "fp16", "compact"] | None = None,
    error_budget: float | None = None,
) -> dict[str, Any]:
    """Copy a cache into another container or codec. Repeat it to resume.

    Args:
        out: The new cache's folder.
        cache: The cache's folder or URL.
        format: The new container. Default: unchanged.
        codec: The new codec. Default: unchanged.
        error_budget: The compact codec's budget. It adds to the error that the cache already has.
    """

def demo(
    *, out: str | PathLike[str] = "gkd-demo", set: str | PathLike[str] | Sequence[str | PathLike[str]] = ()
) -> dict[str, Any]:
    """Cache DINOv2-S, teach its first blocks and a DeiT-Ti by day, test them at dusk, and write a report.

    Args:
        out: The folder for the scenes, the runs and the report.
        set: Override a setting of the demo's recipe, as in `gkd run`.
    """

def distill(
    *,
    cache: str | PathLike[str] | Sequence[str | PathLike[str]] = (),
    teacher: str | PathLike[str] | None = None,
    images: str | PathLike[str] | Sequence[str | PathLike[str]] = (),
    student: str | PathLike[str] | Callable[..., Any] | None = None,
    init: str | PathLike[str] = "pretrained",
    out: str | PathLike[str] | None = None,
    epochs: float | None = None,
    views: int | None = None,
    loss: str | PathLike[str] | Callable[..., Any] = "qsd",
    cls_weight: float = 1,
    feat_weight: float = 1,
    mask_weight: float = 1,
    mask_target: Literal["full", "masked"] = "full",
    optimiser: Literal["adamw", "muon"] = "adamw",
    warm_start: bool = True,
    photometric: bool = False,
    corrupt: float | None = None,
    held_out: int | None = None,
    blocks: int | None = None,
    micro_batch: int | None = None,
    compile: bool | None = None,
    checkpoint_minutes: float = 5,
    tracker: Literal["tensorboard", "wandb"] | Sequence[Literal["tensorboard", "wandb"]] = (),
    workers: int | None = None,
    precision: Literal["auto", "fp16", "bf16", "fp32"] = "auto",
    seed: int = 0,
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    warmup_steps: int | None = None,
    weight_decay: float = 0.05,
    code: str | PathLike[str] | Callable[..., Any] | Sequence[str | PathLike[str] | Callable[..., Any]] = (),
    window: int | None = None,
    size: int = 512,
    patch: int = 16,
    augment: Literal["paper", "crop", "none"] = "paper",
    pixels: Literal["jpeg", "png"] = "jpeg",
    resize: Literal["pinv", "bicubic"] = "pinv",
    mask_ratio: float = 0.5,
) -> dict[str, Any]:
    """Distil a student from a cache, or from a live teacher. Repeat it to resume.

    Args:
        cache: A cache's folder or URL. Repeat to train on several.
        teacher: Train with this live teacher on --images, instead of a cache.
        images: The live teacher's images: a folder or KIND:FOLDER[:SPLIT]. Repeat for several.
        student: A timm name, a name such as dinov2_vits14, local weights, or FILE.py:Class. Default: deit_tiny_patch16_224.
        init: The student's first weights: pretrained, random, an earlier run, or a file.
        out: The run's folder. Default: runs/STUDENT.
        epochs: Length as passes over the records, or over the images with a live teacher.
        views: Use only the first N views of each image. Default: all, or fresh ones with a live teacher.
        loss: qsd: query-based soft distillation. mse: plain regression. cwd: channel-wise. Or FILE.py:Class.
        cls_weight: Weight of the CLS term.
        feat_weight: Weight of the full view's term.
        mask_weight: Weight of the masked view's term. 0 also saves its student pass.
        mask_target: The mask term's target: the teacher's tokens for the full view, or under the same mask.
        optimiser: adamw: the paper's. muon: fewer, slower steps to the same error, at 2.5 times --lr for weight matrices.
        warm_start: Fit the loss's own layers to the untouched student before the first step.
        photometric: Jitter the colours of the student's input, so that reused views differ.
        corrupt: Share of the student's inputs under strong changes of light, weather and sensor. Default: 0.5.
        held_out: Images kept out of training to measure the feature error. Default: 2%, at most 32.
        blocks: Keep only a ViT's first N blocks, which makes it faster.
        micro_batch: Images in one forward pass; gradients accumulate. Default: what fits in memory.
        compile: Compile repeated layers, such as the encoder's blocks. Default: on CUDA, from 1,000 steps.
        checkpoint_minutes: Time between checkpoints.
        tracker: Also log to TensorBoard or Weights & Biases.
        workers: Loader workers. Default: by the cores and the memory.
        precision: Arithmetic. auto: fp16 on CUDA, bf16 on a CPU that has it, else fp32.
        seed: Seed of everything random.
        steps: Optimiser steps. Default: by the size of the data.
        batch_size: Images in one step, over all processes.
        lr: Peak learning rate. Default: by the run's length and batch, and by what the encoder is measured to bear.
        warmup_steps: Steps of linear warm-up. Default: 3% of the run, at most 1,000, and at least 20 if trained weights change.
        weight_decay: AdamW's weight decay. Norms, biases and Mask2Former's embeddings get none.
        code: A class of your own that a stored model is built on, as FILE.py:Class. Nothing else is ever imported.
        window: Cut large images into windows of this side; 0 keeps them whole. Default: --size, for tiles and slides.
        size: Side of a view, in pixels.
        patch: Side of a patch. The teacher's kernel is resized to it.
        augment: paper: crop, flip, RandAugment and erasing. crop: crop and flip. none: the whole image.
        pixels: How a view's pixels are stored. The teacher sees them as decoded.
        resize: How patch kernels are resized: pseudo-inverse, or the paper's bicubic.
        mask_ratio: Share of the patches that a mask hides.
    """

def evaluate(
    *,
    model: str | PathLike[str] | Sequence[str | PathLike[str]],
    data: str | PathLike[str] | Sequence[str | PathLike[str]],
    out: str | PathLike[str] | None = None,
    limit: int | None = None,
    skip_bad_pairs: bool = False,
    classes: str | PathLike[str] | None = None,
    ignore_label: int | None = None,
    class_map: str | PathLike[str] | None = None,
    scale: float | Sequence[float] = (1.0,),
    flip: bool = False,
    batch_size: int | None = None,
    device: str | PathLike[str] | None = None,
    precision: Literal["auto", "fp16", "bf16", "fp32"] = "auto",
    image_size: int | None = None,
    inference: Literal["auto", "whole", "windows"] = "auto",
    stride: int | None = None,
    code: str | PathLike[str] | Callable[..., Any] | Sequence[str | PathLike[str] | Callable[..., Any]] = (),
) -> dict[str, Any]:
    """Score a model on each domain and class. The mean leaves out the domains that it was trained on.

    With several models, the result is {"models": [one such result for each]}.

    Args:
        model: A gkd-segment run. Its best model is used; RUN/last is the last one. Repeat to compare several.
        data: Labelled data, as [NAME=]DATA: a folder, a description, or KIND:FOLDER[:SPLIT]. Repeat for several domains.
        out: Also write the scores to this JSON file. The model's folder keeps them for `gkd report`.
        limit: Score only N images of each domain, from all over it.
        skip_bad_pairs: Leave out images with no mask or a mask of another size, instead of stopping.
        classes: The class file of a folder that has none. Default: the model's classes.
        ignore_label: The mask value that marks unlabelled pixels in your own folder. Default: 255.
        class_map: A YAML file of shared classes, each with the model's and the datasets' classes that count as it.
        scale: Test at this scale. Repeat to average several.
        flip: Also average over the mirrored image.
        batch_size: Images or windows in one pass. Default: by the device and their size. It halves if memory runs out.
        device: Where the model runs, such as cpu or cuda:1. Default: a GPU if there is one.
        precision: Arithmetic. auto: fp16 on CUDA, bf16 on a CPU that has it, else fp32.
        image_size: Short side at which images are seen. Default: the dataset's protocol, or as in training.
        inference: Whole images or sliding windows. auto: as the model was saved, and windows for huge images or a --stride.
        stride: Step between windows. Default: two thirds of the crop.
        code: A class of your own that a stored model is built on, as FILE.py:Class. Nothing else is ever imported.
    """

def export_onnx(
    *,
    out: str | PathLike[str],
    model: str | PathLike[str],
    size: str | PathLike[str] | None = None,
    labels: bool = False,
    fp16: bool = False,
    int8: bool = False,
    images: str | PathLike[str] | Sequence[str | PathLike[str]] = (),
    overwrite: bool = False,
    image_size: int | None = None,
    inference: Literal["auto", "whole", "windows"] = "auto",
    stride: int | None = None,
    code: str | PathLike[str] | Callable[..., Any] | Sequence[str | PathLike[str] | Callable[..., Any]] = (),
) -> dict[str, Any]:
    """Write a model as ONNX, from uint8 RGB (batch, 3, H, W) to class scores (batch, K, H, W) or to labels.

    Args:
        out: The ONNX file.
        model: A gkd-segment run. Its best model is used; RUN/last is the last one.
        size: Take whole frames of this size, as WxH, in any batch. Default: one square window of the crop.
        labels: Give each pixel's class instead of its scores.
        fp16: Store and compute in half precision, for GPUs.
        int8: Quantise the encoder to 8 bits, for CPUs. It is calibrated on --images.
        images: Real pictures to check the file on. Default: generated scenes, or with --int8 the model's training images.
        overwrite: Replace a file that holds another model.
        image_size: Short side at which images are seen. Default: the dataset's protocol, or as in training.
        inference: Whole images or sliding windows. auto: as the model was saved, and windows for huge images or a --stride.
        stride: Step between windows. Default: two thirds of the crop.
        code: A class of your own that a stored model is built on, as FILE.py:Class. Nothing else is ever imported.
    """

def load_model(
    model: str | PathLike[str],
    *,
    scale: float | Sequence[float] = (1.0,),
    flip: bool = False,
    batch_size: int | None = None,
    device: str | PathLike[str] | None = None,
    precision: Literal["auto", "fp16", "bf16", "fp32"] = "auto",
    image_size: int | None = None,
    inference: Literal["auto", "whole", "windows"] = "auto",
    stride: int | None = None,
    code: str | PathLike[str] | Callable[..., Any] | Sequence[str | PathLike[str] | Callable[..., Any]] = (),
) -> Predictor:
    """Load a trained model. Call it with a picture for its labels.

    Args:
        model: A gkd-segment run. Its best model is used; RUN/last is the last one.
        scale: Test at this scale. Repeat to average several.
        flip: Also average over the mirrored image.
        batch_size: Images or windows in one pass. Default: by the device and their size. It halves if memory runs out.
        device: Where the model runs, such as cpu or cuda:1. Default: a GPU if there is one.
        precision: Arithmetic. auto: fp16 on CUDA, bf16 on a CPU that has it, else fp32.
        image_size: Short side at which images are seen. Default: the dataset's protocol, or as in training.
        inference: Whole images or sliding windows. auto: as the model was saved, and windows for huge images or a --stride.
        stride: Step between windows. Default: two thirds of the crop.
        code: A class of your own that a stored model is built on, as FILE.py:Class. Nothing else is ever imported.
    """

def plan_cache(
    *,
    teacher: str | PathLike[str],
    images: str | PathLike[str] | Sequence[str | PathLike[str]],
    out: str | PathLike[str] | None = None,
    spec: str | PathLike[str] | None = None,
    limit: int | None = None,
    disk_budget: int | str | None = None,
    skip_unreadable: bool = False,
    batch_size: int | None = None,
    workers: int | None = None,
    precision: Literal["auto", "fp16", "bf16", "fp32"] = "auto",
    window: int | None = None,
    views: int = 8,
    masked_views: int = 0,
    codec: Literal["int8", "fp16", "compact"] = "int8",
    error_budget: float = 0.018,
    format: Literal["zarr", "webdataset", "hdf5"] = "zarr",
    shard_records: int | None = None,
    size: int = 512,
    patch: int = 16,
    augment: Literal["paper", "crop", "none"] = "paper",
    pixels: Literal["jpeg", "png"] = "jpeg",
    resize: Literal["pinv", "bicubic"] = "pinv",
    mask_ratio: float = 0.5,
    seed: int = 0,
) -> dict[str, Any]:
    """Predict a build's size, its time and when it pays off, from a measured sample. Writes nothing.

    Args:
        teacher: A name such as dinov2_vitb14, a timm name, or local weights.
        images: A folder of images, a description, or KIND:FOLDER[:SPLIT]. Repeat for several.
        out: The cache's folder. Default: cache-TEACHER.
        spec: A named spec or a YAML file of these settings. Options override it.
        limit: Use only N images, from all over the folders. Raise it later to grow the cache.
        disk_budget: Pick the codec and views that fit this size, such as 500GB.
        skip_unreadable: Leave out unreadable images and record them, instead of stopping.
        batch_size: Most views in one teacher pass. Default: by the device and the view's size.
        workers: Loader workers. Default: by the cores and the memory.
        precision: Arithmetic. auto: fp16 on CUDA, bf16 on a CPU that has it, else fp32.
        window: Cut large images into windows of this side; 0 keeps them whole. Default: --size, for tiles and slides.
        views: Augmented views of each image. Raise it later to grow the cache.
        masked_views: Masks for each record, stored with the teacher's tokens under them.
        codec: How tokens are stored: about 8, 16 or 3 bits a value.
        error_budget: Largest relative squared error of a record, for the compact codec.
        format: The container.
        shard_records: Records in a shard. Default: about 128 MB of tokens.
        size: Side of a view, in pixels.
        patch: Side of a patch. The teacher's kernel is resized to it.
        augment: paper: crop, flip, RandAugment and erasing. crop: crop and flip. none: the whole image.
        pixels: How a view's pixels are stored. The teacher sees them as decoded.
        resize: How patch kernels are resized: pseudo-inverse, or the paper's bicubic.
        mask_ratio: Share of the patches that a mask hides.
        seed: Seed of everything random.
    """

def predict(
    *,
    images: str | PathLike[str] | Sequence[str | PathLike[str]],
    out: str | PathLike[str],
    model: str | PathLike[str],
    limit: int | None = None,
    overlay: bool = False,
    confidence: float | None = None,
    overwrite: bool = False,
    scale: float | Sequence[float] = (1.0,),
    flip: bool = False,
    batch_size: int | None = None,
    device: str | PathLike[str] | None = None,
    precision: Literal["auto", "fp16", "bf16", "fp32"] = "auto",
    image_size: int | None = None,
    inference: Literal["auto", "whole", "windows"] = "auto",
    stride: int | None = None,
    code: str | PathLike[str] | Callable[..., Any] | Sequence[str | PathLike[str] | Callable[..., Any]] = (),
) -> dict[str, Any]:
    """Write STEM.png of class indices, with the classes' palette, for each image. Repeat it to resume.

    Args:
        images: An image, a folder, or KIND:FOLDER[:SPLIT]. Repeat for several.
        out: The folder for the masks.
        model: A gkd-segment run. Its best model is used; RUN/last is the last one.
        limit: Use only N images, from all over the folders.
        overlay: Also write each mask in colour over its image, as STEM.overlay.jpg.
        confidence: Leave pixels under this probability unlabelled, and make --out a dataset that --data accepts.
        overwrite: Replace files in --out that came from another model, image or settings. Never an input.
        scale: Test at this scale. Repeat to average several.
        flip: Also average over the mirrored image.
        batch_size: Images or windows in one pass. Default: by the device and their size. It halves if memory runs out.
        device: Where the model runs, such as cpu or cuda:1. Default: a GPU if there is one.
        precision: Arithmetic. auto: fp16 on CUDA, bf16 on a CPU that has it, else fp32.
        image_size: Short side at which images are seen. Default: the dataset's protocol, or as in training.
        inference: Whole images or sliding windows. auto: as the model was saved, and windows for huge images or a --stride.
        stride: Step between windows. Default: two thirds of the crop.
        code: A class of your own that a stored model is built on, as FILE.py:Class. Nothing else is ever imported.
    """

def report(
    runs: str | PathLike[str] | Sequence[str | PathLike[str]],
    *,
    out: str | PathLike[str] = "report.html",
    pictures: int = 3,
    code: str | PathLike[str] | Callable[..., Any] | Sequence[str | PathLike[str] | Callable[..., Any]] = (),
) -> dict[str, Any]:
    """Write accuracy against cost, scores, confusions, curves and pictures into one HTML file.

    Args:
        runs: Distillation runs, segmentation runs, or a recipe's folder.
        out: The HTML file.
        pictures: Pictures for each run and domain.
        code: A class of your own that a stored model is built on, as FILE.py:Class. Nothing else is ever imported.
    """

def run_recipe(
    recipe: str | PathLike[str],
    *,
    out: str | PathLike[str] = "gkd-runs",
    set: str | PathLike[str] | Sequence[str | PathLike[str]] = (),
    dry_run: bool = False,
) -> dict[str, Any]:
    """Run a pipeline or a grid from YAML, and write its report. Repeat it to resume.

    Args:
        recipe: A YAML file, or the name of a shipped recipe.
        out: Where stages are kept. Recipes that share it share their stages.
        set: Override a variable (NAME=VALUE) or a setting (STAGE.KEY=VALUE). Repeat for several.
        dry_run: List the stages with their disk and time, and run nothing.
    """

def train_segmenter(
    *,
    data: str | PathLike[str] | Sequence[str | PathLike[str]],
    out: str | PathLike[str],
    encoder: str | PathLike[str] | Callable[..., Any] | None = None,
    init: str | PathLike[str] = "pretrained",
    head: str | PathLike[str] | Callable[..., Any] = "mask2former",
    crop: int = 512,
    patch: int | None = None,
    resize: Literal["pinv", "bicubic"] = "pinv",
    image_size: int | None = None,
    label_fraction: float | str = 1,
    val: str | PathLike[str] | Sequence[str | PathLike[str]] = (),
    val_fraction: float = 0.1,
    val_every: int | None = None,
    inference: Literal["auto", "whole", "windows"] = "auto",
    unfreeze: bool | None = None,
    encoder_lr_scale: float | None = None,
    corrupt: float | None = None,
    cache: str | PathLike[str] | Sequence[str | PathLike[str]] = (),
    records: int = 1,
    soft_weight: float = 1,
    teacher: str | PathLike[str] | None = None,
    distill_loss: str | PathLike[str] | Callable[..., Any] = "mse",
    distill_weight: float = 1,
    ignored_as_negative: bool = False,
    upsample_masks: bool = False,
    blocks: int | None = None,
    micro_batch: int | None = None,
    compile: bool | None = None,
    checkpoint_minutes: float = 5,
    tracker: Literal["tensorboard", "wandb"] | Sequence[Literal["tensorboard", "wandb"]] = (),
    workers: int | None = None,
    precision: Literal["auto", "fp16", "bf16", "fp32"] = "auto",
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    warmup_steps: int | None = None,
    weight_decay: float = 0.05,
    seed: int = 0,
    code: str | PathLike[str] | Callable[..., Any] | Sequence[str | PathLike[str] | Callable[..., Any]] = (),
    skip_bad_pairs: bool = False,
    classes: str | PathLike[str] | None = None,
    ignore_label: int | None = None,
    class_map: str | PathLike[str] | None = None,
) -> dict[str, Any]:
    """Train a segmentation head on an encoder, which is frozen unless told otherwise. Repeat it to resume.

    Args:
        data: Labelled data: a folder or KIND:FOLDER[:SPLIT]. Repeat for several source domains.
        out: The run's folder.
        encoder: A distillation run, a model name, local weights, or FILE.py:Class. Required, unless --init is a run.
        init: pretrained or random: the encoder's first weights. Or a finished model, to train on from, head and all.
        head: fast, linear, mask2former, mask2former-lite, or FILE.py:Class.
        crop: Side of the training crop and of the test window.
        patch: Resize the encoder's patches to this. Default: unchanged.
        resize: How patch kernels are resized: pseudo-inverse, or the paper's bicubic.
        image_size: Short side at which images are seen; training varies it from 0.5x to 2x. Default: the dataset's.
        label_fraction: Train on a seeded share of the labels, such as 1/16.
        val: Data that selects the best model. Default: the source's val split, or a part of --data.
        val_fraction: Share held out, at most 100 images, when there is no val split. 0 turns validation off.
        val_every: Steps between validations. Default: a tenth of the run, at least 200.
        inference: How the model will see images. auto: whole, if that is as accurate on validation as sliding windows.
        unfreeze: Train the encoder too. Default: only with --cache.
        encoder_lr_scale: An unfrozen encoder's share of the learning rate. Default: by what it is measured to bear.
        corrupt: Share of the inputs under strong changes of light, weather and sensor. Default: 0.5 if the encoder trains.
        cache: Also learn from a cache's records, through the teacher's tokens and its soft labels. Repeat for several.
        records: Records of --cache for each labelled crop.
        soft_weight: Weight of the soft labels. At 0 the cache's teacher is not needed at all.
        teacher: Add a distillation loss from this live teacher. With --cache: where its teacher is now, if it has moved.
        distill_loss: The loss on the teacher's tokens, as gkd-distill's --loss.
        distill_weight: Weight of the loss on the teacher's tokens.
        ignored_as_negative: Count ignored pixels as outside every mask, as the paper's code does.
        upsample_masks: At test time, upsample each query's mask before mixing, as the paper does. Slower.
        blocks: Keep only a ViT's first N blocks, which makes it faster.
        micro_batch: Images in one forward pass; gradients accumulate. Default: what fits in memory.
        compile: Compile repeated layers, such as the encoder's blocks. Default: on CUDA, from 1,000 steps.
        checkpoint_minutes: Time between checkpoints.
        tracker: Also log to TensorBoard or Weights & Biases.
        workers: Loader workers. Default: by the cores and the memory.
        precision: Arithmetic. auto: fp16 on CUDA, bf16 on a CPU that has it, else fp32.
        steps: Optimiser steps. Default: by the size of the data.
        batch_size: Images in one step, over all processes.
        lr: Peak learning rate. Default: by the run's length and batch, and by what the encoder is measured to bear.
        warmup_steps: Steps of linear warm-up. Default: 3% of the run, at most 1,000, and at least 20 if trained weights change.
        weight_decay: AdamW's weight decay. Norms, biases and Mask2Former's embeddings get none.
        seed: Seed of everything random.
        code: A class of your own that a stored model is built on, as FILE.py:Class. Nothing else is ever imported.
        skip_bad_pairs: Leave out images with no mask or a mask of another size, instead of stopping.
        classes: The class file of a folder that has none. Default: the model's classes.
        ignore_label: The mask value that marks unlabelled pixels in your own folder. Default: 255.
        class_map: A YAML file of shared classes, each with the model's and the datasets' classes that count as it.
    """

def verify_cache(
    cache: str | PathLike[str],
    *,
    live: int = 0,
    repair: bool = False,
    teacher: str | PathLike[str] | None = None,
    images: str | PathLike[str] | Sequence[str | PathLike[str]] = (),
    spec: str | PathLike[str] | None = None,
    workers: int | None = None,
    precision: Literal["auto", "fp16", "bf16", "fp32"] = "auto",
) -> dict[str, Any]:
    """Check that a cache is complete and that every file has its checksum. `ok` tells the result.

    Args:
        cache: The cache's folder or URL.
        live: Also compare this many records with the live teacher.
        repair: Rebuild what is missing or damaged. Shards need the teacher and the source images.
        teacher: Where the teacher's weights are now, if they have moved.
        images: Where the source images are now, if they have moved.
        spec: The settings that the cache was built with, as for build. Only to rebuild a lost manifest that has no spare.
        workers: Loader workers. Default: by the cores and the memory.
        precision: Arithmetic. auto: fp16 on CUDA, bf16 on a CPU that has it, else fp32.
    """
