"""Settings of the commands that use a trained model, and of `gkd`'s own."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gkd_offline.errors import repeated
from gkd_offline.settings.base import Codes, Compute, Location, Many, Name, Names, Settings, Side, Trusted, flag
from gkd_offline.settings.data import LabelledData
from gkd_offline.settings.training import Inference

REPORT_SIGNATURE = b'name="generator" content="gkd-offline"'
MAX_FRAME_SIDE = 8192


def _frame(value: Any) -> str:
    text = "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    sides = re.fullmatch(r"\s*(\d{1,9})\s*[xX\u00d7]\s*(\d{1,9})\s*", text)
    if not sides or not all(0 < int(side) <= MAX_FRAME_SIDE for side in sides.groups()):
        raise ValueError(f"write the width and then the height, as in 1280x720, each from 1 to {MAX_FRAME_SIDE}")
    return f"{int(sides[1])}x{int(sides[2])}"


def frame_size(text: str) -> tuple[int, int]:
    width, height = map(int, text.split("x"))
    return width, height


def _alone(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _each_once(overrides: tuple[str, ...]) -> tuple[str, ...]:
    if twice := repeated(text.partition("=")[0].strip() for text in dict.fromkeys(overrides)):
        raise ValueError(f"{twice[0]} is given two values. For a list, write {twice[0]}=[a, b]")
    return overrides


Overrides = Annotated[Names, AfterValidator(_each_once)]
Frame = Annotated[str, BeforeValidator(_frame)]
"""WxH, or in Python also (width, height)."""
Locations = Annotated[tuple[Location, ...], Many]
Device = Annotated[str, BeforeValidator(str)]
"""A name, or in Python also a torch.device."""


class ModelSettings(Settings):
    model: Location
    """A gkd-segment run. Its best model is used; RUN/last is the last one."""


class Seeing(Trusted):
    image_size: Side | None = None
    """Short side at which images are seen. Default: the dataset's protocol, or as in training."""
    inference: Inference = "auto"
    """Whole images or sliding windows. auto: as the model was saved, and windows for huge images or a --stride."""
    stride: int | None = Field(None, ge=1)
    """Step between windows. Default: two thirds of the crop."""

    @model_validator(mode="after")
    def _has_windows_to_step(self) -> Self:
        if self.stride and self.inference == "whole":
            raise ValueError("--stride is for windows, so it cannot go with --inference whole")
        return self


class Inferring(Compute, Seeing):
    scale: Annotated[tuple[Annotated[float, Field(ge=0.1, le=4)], ...], Many] = Field((1.0,), min_length=1)
    """Test at this scale. Repeat to average several."""
    flip: bool = False
    """Also average over the mirrored image."""
    batch_size: int | None = Field(None, ge=1, le=1024)
    """Images or windows in one pass. Default: by the device and their size. It halves if memory runs out."""
    device: Device | None = None
    """Where the model runs, such as cpu or cuda:1. Default: a GPU if there is one."""


class InferenceSettings(Inferring, ModelSettings):
    pass


class EvalSettings(LabelledData, Inferring):
    model: Annotated[Location | Annotated[Locations, Field(min_length=2)], BeforeValidator(_alone)]
    """A gkd-segment run. Its best model is used; RUN/last is the last one. Repeat to compare several."""
    data: Names = Field(min_length=1)
    """Labelled data, as [NAME=]DATA: a folder, a description, or KIND:FOLDER[:SPLIT]. Repeat for several domains."""
    out: Location | None = None
    """Also write the scores to this JSON file. The model's folder keeps them for `gkd report`."""
    limit: int | None = Field(None, ge=1)
    """Score only N images of each domain, from all over it."""

    @property
    def models(self) -> tuple[Path, ...]:
        return self.model if isinstance(self.model, tuple) else (self.model,)


class PredictSettings(InferenceSettings):
    images: Names = Field(min_length=1)
    """An image, a folder, or KIND:FOLDER[:SPLIT]. Repeat for several."""
    out: Location
    """The folder for the masks."""
    limit: int | None = Field(None, ge=1)
    """Use only N images, from all over the folders."""
    overlay: bool = False
    """Also write each mask in colour over its image, as STEM.overlay.jpg."""
    confidence: float | None = Field(None, ge=0, le=1)
    """Leave pixels under this probability unlabelled, and make --out a dataset that --data accepts."""
    overwrite: bool = False
    """Replace files in --out that came from another model, image or settings. Never an input."""


class ExportSettings(Seeing, ModelSettings):
    out: Location
    """The ONNX file."""
    size: Frame | None = None
    """Take whole frames of this size, as WxH, in any batch. Default: one square window of the crop."""
    labels: bool = False
    """Give each pixel's class instead of its scores."""
    fp16: bool = False
    """Store and compute in half precision, for GPUs."""
    int8: bool = False
    """Quantise the encoder to 8 bits, for CPUs. It is calibrated on --images."""
    images: Names = ()
    """Real pictures to check the file on. Default: generated scenes, or with --int8 the model's training images."""
    overwrite: bool = False
    """Replace a file that holds another model."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.fp16 and self.int8:
            raise ValueError("Give --fp16 or --int8, not both")
        if not self.size and (given := self.changed("image_size", "inference", "stride")):
            raise ValueError(f"{flag(min(given))} needs --size: without it, the file takes one window as it is")
        return self


class BenchSettings(Compute, Trusted):
    size: Frame
    """The frames' size, as WxH."""
    model: Locations = ()
    """A gkd-segment run, or an ONNX file from export --size. Repeat for several."""
    encoder: Codes = ()
    """Time untrained models on this encoder. Repeat for several. Default without --model: three small ones."""
    head: Codes = ()
    """The untrained models' head. Repeat for several. Default: fast."""
    blocks: Annotated[tuple[Annotated[int, Field(ge=1)], ...], Many] = ()
    """The blocks that untrained ViTs keep. Repeat for several. Default: all."""
    image_size: Annotated[tuple[Side, ...], Many] = ()
    """Short side at which frames are seen. Repeat for several. Default: a run's own; untrained, 140, 168 and 224."""
    class_count: int = Field(19, ge=2, le=255)
    """The untrained models' number of classes."""
    budget: float | None = Field(None, gt=0)
    """Say which models take at most this many milliseconds for a frame."""
    onnx: bool | None = None
    """Also export each model and time it in onnxruntime. Default: runs, if the export extra is installed."""
    int8: bool = False
    """Also time each model's int8 export."""
    threads: int | None = Field(None, ge=1, le=1024)
    """CPU threads. Default: as many as torch uses."""
    device: Device | None = None
    """Where torch runs, such as cpu or cuda:1. Default: a GPU if there is one. onnxruntime runs on the CPU."""

    @property
    def has_untrained(self) -> bool:
        return bool(self.encoder) or not self.model

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not self.has_untrained and (given := self.changed("head", "blocks", "class_count")):
            raise ValueError(f"{flag(min(given))} is for untrained models, so it needs --encoder")
        return self


class ReportSettings(Trusted):
    runs: Locations = Field(min_length=1)
    """Distillation runs, segmentation runs, or a recipe's folder."""
    out: Location = Path("report.html")
    """The HTML file."""
    pictures: int = Field(3, ge=0, le=32)
    """Pictures for each run and domain."""


class RunSettings(Settings):
    recipe: Name
    """A YAML file, or the name of a shipped recipe."""
    out: Location = Path("gkd-runs")
    """Where stages are kept. Recipes that share it share their stages."""
    set: Overrides = ()
    """Override a variable (NAME=VALUE) or a setting (STAGE.KEY=VALUE). Repeat for several."""
    dry_run: bool = False
    """List the stages with their disk and time, and run nothing."""


class DemoSettings(Settings):
    out: Location = Path("gkd-demo")
    """The folder for the scenes, the runs and the report."""
    set: Overrides = ()
    """Override a setting of the demo's recipe, as in `gkd run`."""
