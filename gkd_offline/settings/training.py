"""Settings of the two trainers."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from gkd_offline.settings.base import Loading, Location, Many, Name, Names, Seed, Settings, flag
from gkd_offline.settings.cache import MAX_SIZE, Resize, ViewSpec
from gkd_offline.settings.data import LabelledData

HeadName = Literal["mask2former", "mask2former-lite", "linear"]
LossName = Literal["qsd", "mse"]
OptimiserName = Literal["adamw", "muon"]


class Operation(Loading):
    """How a run is carried out. These may change when it is resumed."""

    micro_batch: int | None = Field(None, ge=1)
    """Images in one forward pass; gradients accumulate. Default: what fits in memory."""
    compile: bool | None = None
    """Compile the encoder's blocks. Default: on CUDA, for runs of 1,000 steps or more."""
    checkpoint_minutes: float = Field(5, ge=0)
    """Time between checkpoints."""
    tracker: Annotated[tuple[Literal["tensorboard", "wandb"], ...], Many] = ()
    """Also log to TensorBoard or Weights & Biases."""


class Schedule(Settings):
    steps: int | None = Field(None, ge=0, le=10**8)
    """Optimiser steps. Default: by the size of the data."""
    batch_size: int | None = Field(None, ge=1, le=65536)
    """Images in one step, over all processes."""
    lr: float | None = Field(None, gt=0, le=1)
    """Peak learning rate. Default: by the length and batch of the run."""
    warmup_steps: int | None = Field(None, ge=0)
    """Steps of linear warm-up. Default: 3% of the run, at most 1,000."""
    weight_decay: float = Field(0.05, ge=0)
    """AdamW's weight decay. Norms, biases and Mask2Former's embeddings get none."""


class DistillSettings(Operation, Schedule, ViewSpec):
    cache: Names = ()
    """A cache's folder or URL. Repeat to train on several."""
    teacher: Name | None = None
    """Train with this live teacher on --images, instead of a cache."""
    images: Names = ()
    """The live teacher's images: a folder or KIND:FOLDER[:SPLIT]. Repeat for several."""
    student: Name | None = None
    """A timm name, a name such as dinov2_vits14, or local weights. Default: deit_tiny_patch16_224."""
    init: Name = "pretrained"
    """The student's first weights: pretrained, random, an earlier run, or a file."""
    out: Location | None = None
    """The run's folder. Default: runs/STUDENT."""
    epochs: float | None = Field(None, gt=0, le=10**6)
    """Length as passes over the records, or over the images with a live teacher."""
    views: int | None = Field(None, ge=1)
    """Use only the first N views of each image. Default: all, or fresh ones with a live teacher."""
    loss: LossName = "qsd"
    """qsd: query-based soft distillation. mse: plain regression."""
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
    """Fit the heads by ridge regression before the first step."""
    photometric: bool = False
    """Jitter the colours of the student's input, so that reused views differ."""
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
        if self.cache and (fixed := self.model_fields_set & {"size", "patch", "augment", "pixels"}):
            raise ValueError(f"{flag(min(fixed))} is for a live teacher: a cache brings its own")
        return self

    @property
    def folder(self) -> Path:
        return self.out or Path("runs") / Path(self.student or "student").stem


def _fraction(value: Any) -> Any:
    try:
        return float(Fraction(value)) if isinstance(value, str) else value
    except (ValueError, ZeroDivisionError):
        raise ValueError("write a number such as 0.25, or a fraction such as 1/16") from None


class SegmentSettings(Operation, Schedule, LabelledData):
    encoder: Name
    """A distillation run, a model name, or local weights."""
    data: Names = Field(min_length=1)
    """Labelled data: a folder or KIND:FOLDER[:SPLIT]. Repeat for several source domains."""
    out: Location
    """The run's folder."""
    init: Literal["pretrained", "random"] = "pretrained"
    """Whether the encoder keeps its weights."""
    head: HeadName = "mask2former"
    """The decoder."""
    crop: int = Field(512, ge=32, le=2048)
    """Side of the training crop and of the test window."""
    patch: int | None = Field(None, ge=4, le=64)
    """Resize the encoder's patches to this. Default: unchanged."""
    resize: Resize = "pinv"
    """How patch kernels are resized: pseudo-inverse, or the paper's bicubic."""
    image_size: int | None = Field(None, ge=16, le=4 * MAX_SIZE)
    """Short side at which images are seen; training varies it from 0.5x to 2x. Default: the dataset's."""
    label_fraction: Annotated[float, BeforeValidator(_fraction)] = Field(1, gt=0, le=1)
    """Train on a seeded share of the labels, such as 1/16."""
    val: Names = ()
    """Data that selects the best model. Default: the source's val split, or a part of --data."""
    val_fraction: float = Field(0.1, ge=0, lt=1)
    """Share held out, at most 100 images, when there is no val split. 0 turns validation off."""
    val_every: int | None = Field(None, ge=1)
    """Steps between validations. Default: a tenth of the run, at least 200."""
    unfreeze: bool = False
    """Train the encoder too."""
    encoder_lr_scale: float = Field(0.1, gt=0)
    """An unfrozen encoder's share of the learning rate."""
    teacher: Name | None = None
    """Single-stage training: add a distillation loss from this live teacher. Needs --unfreeze."""
    distill_loss: LossName = "mse"
    """The single-stage distillation loss."""
    distill_weight: float = Field(1, gt=0)
    """Weight of the single-stage distillation loss."""
    ignored_as_negative: bool = False
    """Count ignored pixels as outside every mask, as the paper's code does."""
    upsample_masks: bool = False
    """At test time, upsample each query's mask before mixing, as the paper does. Slower."""
    seed: Seed = 0
    """Seed of everything random."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        needs = {
            "teacher": (self.unfreeze, "--unfreeze"),
            "encoder_lr_scale": (self.unfreeze, "--unfreeze"),
            "distill_loss": (self.teacher, "--teacher"),
            "distill_weight": (self.teacher, "--teacher"),
            "ignored_as_negative": (self.head != "linear", "a Mask2Former head"),
            "upsample_masks": (self.head != "linear", "a Mask2Former head"),
        }
        for key, (met, what) in needs.items():
            if getattr(self, key) != type(self).model_fields[key].default and not met:
                raise ValueError(f"{flag(key)} needs {what}")
        return self
