"""Settings of the commands that use a trained model, and of `gkd`'s own."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from gkd_offline.settings.base import Compute, Location, Many, Name, Names, Settings, Trusted
from gkd_offline.settings.data import LabelledData
from gkd_offline.settings.training import Inference

REPORT_SIGNATURE = b'name="generator" content="gkd-offline"'


class ModelSettings(Trusted):
    model: Location
    """A gkd-segment run. Its best model is used; RUN/last is the last one."""


class InferenceSettings(Compute, ModelSettings):
    image_size: int | None = Field(None, ge=16, le=16384)
    """Short side at which images are seen. Default: the dataset's protocol, or as in training."""
    scale: Annotated[tuple[Annotated[float, Field(ge=0.1, le=4)], ...], Many] = Field((1.0,), min_length=1)
    """Test at this scale. Repeat to average several."""
    flip: bool = False
    """Also average over the mirrored image."""
    inference: Inference = "auto"
    """Whole images or sliding windows. auto: as the model was saved, and windows for huge images or a --stride."""
    stride: int | None = Field(None, ge=1)
    """Step between windows. Default: two thirds of the crop."""
    batch_size: int | None = Field(None, ge=1, le=1024)
    """Windows in one pass. Default: by the device and the crop."""


class EvalSettings(LabelledData, InferenceSettings):
    data: Names = Field(min_length=1)
    """Labelled data, as [NAME=]DATA: a folder, a description, or KIND:FOLDER[:SPLIT]. Repeat for several domains."""
    out: Location | None = None
    """Also write the scores to this JSON file. The model's folder keeps them for `gkd report`."""
    limit: int | None = Field(None, ge=1)
    """Score only N images of each domain, from all over it."""


class PredictSettings(InferenceSettings):
    images: Names = Field(min_length=1)
    """An image, a folder, or KIND:FOLDER[:SPLIT]. Repeat for several."""
    out: Location
    """The folder for the masks."""
    limit: int | None = Field(None, ge=1)
    """Use only N images, from all over the folders."""
    overlay: bool = False
    """Also write each mask in colour over its image, as STEM.overlay.jpg."""
    overwrite: bool = False
    """Replace files in --out that this model and these settings did not write. Never an input."""


class ExportSettings(ModelSettings):
    out: Location
    """The ONNX file."""
    overwrite: bool = False
    """Replace a file that holds another model."""


class ReportSettings(Settings):
    runs: Annotated[tuple[Location, ...], Many] = Field(min_length=1)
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
    set: Names = ()
    """Override a variable (NAME=VALUE) or a setting (STAGE.KEY=VALUE). Repeat for several."""
    dry_run: bool = False
    """List the stages with their disk and time, and run nothing."""


class DemoSettings(Settings):
    out: Location = Path("gkd-demo")
    """The folder for the scenes, the runs and the report."""
    set: Names = ()
    """Override a setting of the demo's recipe, as in `gkd run`."""
