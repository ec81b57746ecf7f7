"""Settings of the two trainers."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from gkd_offline.own_code import name_of
from gkd_offline.settings.base import Code, Loading, Location, Many, Name, Names, Seed, Settings, Trusted, flag
from gkd_offline.settings.cache import MAX_SIZE, Resize, ViewSpec, Windows
from gkd_offline.settings.data import LabelledData

FRESH = ("pretrained", "random")
"""The values of --init that name no run or file."""
Inference = Literal["auto", "whole", "windows"]
OptimiserName = Literal["adamw", "muon"]


class Operation(Loading):
    """How a run is carried out. These may change when it is resumed."""

    micro_batch: int | None = Field(default=None, ge=1)
    """Images in one forward pass; gradients accumulate. Default: what fits in memory."""
    compile: bool | None = None
    """Compile repeated layers, such as the encoder's blocks. Default: on CUDA, from 1,000 steps."""
    checkpoint_minutes: float = Field(default=5, ge=0)
    """Time between checkpoints."""
    tracker: Annotated[tuple[Literal["tensorboard", "wandb"], ...], Many] = ()
    """Also log to TensorBoard or Weights & Biases."""


class ScheduleSettings(Settings):
    steps: int | None = Field(None, ge=0, le=10**8)
    """Optimiser steps. Default: by the size of the data."""
    batch_size: int | None = Field(None, ge=1, le=65536)
    """Images in one step, over all processes."""
    lr: float | None = Field(None, gt=0, le=1)
    """Peak learning rate. Default: by the run's length and batch, and by what the encoder is measured to bear."""
    warmup_steps: int | None = Field(None, ge=0)
    """Steps of linear warm-up. Default: 3% of the run, at most 1,000, and at least 20 if trained weights change."""
    weight_decay: float = Field(0.05, ge=0)
    """AdamW's weight decay. Norms, biases and Mask2Former's embeddings get none."""
    seed: Seed = 0
    """Seed of everything random."""


class Training(Operation, ScheduleSettings, Trusted):
    blocks: int | None = Field(None, ge=1)
    """Keep only a ViT's first N blocks, which makes it faster."""


class DistillSettings(Training, Windows, ViewSpec):
    cache: Names = ()
    """A cache's folder or URL. Repeat to train on several."""
    teacher: Name | None = None
    """Train with this live teacher on --images, instead of a cache."""
    images: Names = ()
    """The live teacher's images: a folder or KIND:FOLDER[:SPLIT]. Repeat for several."""
    student: Code | None = None
    """A timm name, a name such as dinov2_vits14, local weights, or FILE.py:Class. Default: deit_tiny_patch16_224."""
    init: Name = "pretrained"
    """The student's first weights: pretrained, random, an earlier run, or a file."""
    out: Location | None = None
    """The run's folder. Default: runs/STUDENT."""
    epochs: float | None = Field(None, gt=0, le=10**6)
    """Length as passes over the records, or over the images with a live teacher."""
    views: int | None = Field(None, ge=1)
    """Use only the first N views of each image. Default: all, or fresh ones with a live teacher."""
    loss: Code = "qsd"
    """qsd: query-based soft distillation. mse: plain regression. cwd: channel-wise. Or FILE.py:Class."""
    cls_weight: float = Field(1, ge=0)
    """Weight of the CLS term."""
    feat_weight: float = Field(1, ge=0)
    """Weight of the full view's term."""
    mask_weight: float = Field(1, ge=0)
    """Weight of the masked view's term. 0 also saves its student pass."""
    mask_target: Literal["full", "masked"] = "full"
    """The mask term's target: the teacher's tokens for the full view, or under the same mask."""
    optimiser: OptimiserName = "adamw"
    """adamw: the paper's. muon: fewer, slower steps to the same error, at 2.5 times --lr for weight matrices."""
    warm_start: bool = True
    """Fit the loss's own layers to the untouched student before the first step."""
    photometric: bool = False
    """Jitter the colours of the student's input, so that reused views differ."""
    corrupt: float | None = Field(None, ge=0, le=1)
    """Share of the student's inputs under strong changes of light, weather and sensor. Default: 0.5."""
    held_out: int | None = Field(None, ge=0)
    """Images kept out of training to measure the feature error. Default: 2%, at most 32."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if bool(self.cache) == bool(self.teacher) or bool(self.teacher) != bool(self.images):
            raise ValueError("Give either --cache, or --teacher with --images")
        if self.steps is not None and self.epochs is not None:
            raise ValueError("Give --steps or --epochs, not both")
        if not (self.cls_weight or self.feat_weight or self.mask_weight):
            raise ValueError("At least one of --cls-weight, --feat-weight and --mask-weight must be above 0")
        if self.mask_target == "masked" and not self.mask_weight:
            raise ValueError("--mask-target masked needs a --mask-weight above 0")
        if self.cache and (fixed := self.model_fields_set & {"size", "patch", "augment", "pixels", "window"}):
            raise ValueError(f"{flag(min(fixed))} is for a live teacher: a cache brings its own")
        return self

    @property
    def folder(self) -> Path:
        return self.out or Path("runs") / Path(name_of(self.student or "student")).stem


def _fraction(value: Any) -> Any:
    try:
        return float(Fraction(value)) if isinstance(value, str) else value
    except (ValueError, ZeroDivisionError):
        raise ValueError("write a number such as 0.25, or a fraction such as 1/16") from None


class SegmentSettings(Training, LabelledData):
    encoder: Code | None = None
    """A distillation run, a model name, local weights, or FILE.py:Class. Required, unless --init is a run."""
    data: Names = Field(min_length=1)
    """Labelled data: a folder or KIND:FOLDER[:SPLIT]. Repeat for several source domains."""
    out: Location
    """The run's folder."""
    init: Name = "pretrained"
    """pretrained or random: the encoder's first weights. Or a finished model, to train on from, head and all."""
    head: Code = "mask2former"
    """fast, linear, mask2former, mask2former-lite, or FILE.py:Class."""
    crop: int = Field(512, ge=32, le=2048)
    """Side of the training crop and of the test window."""
    patch: int | None = Field(None, ge=4, le=64)
    """Resize the encoder's patches to this. Default: unchanged."""
    resize: Resize = "pinv"
    """How patch kernels are resized: pseudo-inverse, or the paper's bicubic."""
    image_size: int | None = Field(None, ge=16, le=4 * MAX_SIZE)
    """Short side at which images are seen; training varies it from 0.5x to 2x. Default: the dataset's."""
    label_fraction: Annotated[float, Fraction, BeforeValidator(_fraction)] = Field(1, gt=0, le=1)
    """Train on a seeded share of the labels, such as 1/16."""
    val: Names = ()
    """Data that selects the best model. Default: the source's val split, or a part of --data."""
    val_fraction: float = Field(0.1, ge=0, lt=1)
    """Share held out, at most 100 images, when there is no val split. 0 turns validation off."""
    val_every: int | None = Field(None, ge=1)
    """Steps between validations. Default: a tenth of the run, at least 200."""
    inference: Inference = "auto"
    """How the model will see images. auto: whole, if that is as accurate on validation as sliding windows."""
    unfreeze: bool | None = None
    """Train the encoder too. Default: only with --cache."""
    encoder_lr_scale: float | None = Field(None, gt=0)
    """An unfrozen encoder's share of the learning rate. Default: by what it is measured to bear."""
    corrupt: float | None = Field(None, ge=0, le=1)
    """Share of the inputs under strong changes of light, weather and sensor. Default: 0.5 if the encoder trains."""
    cache: Names = ()
    """Also learn from a cache's records, through the teacher's tokens and its soft labels. Repeat for several."""
    records: int = Field(1, ge=1, le=64)
    """Records of --cache for each labelled crop."""
    soft_weight: float = Field(1, ge=0)
    """Weight of the soft labels. At 0 the cache's teacher is not needed at all."""
    teacher: Name | None = None
    """Add a distillation loss from this live teacher. With --cache: where its teacher is now, if it has moved."""
    distill_loss: Code = "mse"
    """The loss on the teacher's tokens, as gkd-distill's --loss."""
    distill_weight: float = Field(1, ge=0)
    """Weight of the loss on the teacher's tokens."""
    ignored_as_negative: bool = False
    """Count ignored pixels as outside every mask, as the paper's code does."""
    upsample_masks: bool = False
    """At test time, upsample each query's mask before mixing, as the paper does. Slower."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.encoder is None and not self.continues:
            raise ValueError("--encoder is required")
        if self.teacher and not self.cache and not self.distill_weight:
            raise ValueError("--teacher needs a --distill-weight above 0")
        trains = bool(self.cache) if self.unfreeze is None else self.unfreeze
        if self.cache and not (self.soft_weight or (trains and self.distill_weight)):
            raise ValueError("--cache needs a --soft-weight above 0, or a --distill-weight and an encoder that trains")
        needs = {
            "teacher": (self.soft_weight, "a --soft-weight above 0") if self.cache else (trains, "--unfreeze"),
            "encoder_lr_scale": (trains, "--unfreeze"),
            **dict.fromkeys(("records", "soft_weight"), (self.cache, "--cache")),
            **dict.fromkeys(
                ("distill_loss", "distill_weight"),
                (trains and (self.teacher or self.cache), "--teacher or --cache, and an encoder that trains"),
            ),
        }
        for key in self.changed(*needs):
            if not needs[key][0]:
                raise ValueError(f"{flag(key)} needs {needs[key][1]}")
        return self

    @property
    def continues(self) -> bool:
        return self.init not in FRESH
