"""Settings of the `gkd-cache` commands."""

from importlib import resources
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ByteSize, Field, field_validator, model_validator

from gkd_offline.errors import GkdError, suggestion
from gkd_offline.files import read_yaml
from gkd_offline.settings.base import Loading, Location, Name, Names, Seed, Settings

CodecName = Literal["int8", "fp16", "compact"]
FormatName = Literal["zarr", "webdataset", "hdf5"]
Resize = Literal["pinv", "bicubic"]
MAX_SIZE = 4096
MAX_GRID = 128


def check_grid(size: int, patch: int) -> None:
    if size % patch:
        nearest = max(1, round(size / patch)) * patch
        raise ValueError(f"--size {size} is not a multiple of --patch {patch}: try --size {nearest}")
    if size // patch > MAX_GRID:
        raise ValueError(f"--size {size} at --patch {patch} is over the limit of {MAX_GRID} patches a side")


class ViewSpec(Settings):
    """What the teacher sees."""

    size: int = Field(512, ge=16, le=MAX_SIZE)
    """Side of a view, in pixels."""
    patch: int = Field(16, ge=4, le=64)
    """Side of a patch. The teacher's kernel is resized to it."""
    augment: Literal["paper", "crop", "none"] = "paper"
    """paper: crop, flip, RandAugment and erasing. crop: crop and flip. none: the whole image."""
    pixels: Literal["jpeg", "png"] = "jpeg"
    """How a view's pixels are stored. The teacher sees them as decoded."""
    resize: Resize = "pinv"
    """How patch kernels are resized: pseudo-inverse, or the paper's bicubic."""
    mask_ratio: float = Field(0.5, gt=0, lt=1)
    """Share of the patches that a mask hides."""
    seed: Seed = 0
    """Seed of everything random."""

    @model_validator(mode="after")
    def _grid_is_whole(self) -> Self:
        check_grid(self.size, self.patch)
        return self

    @property
    def patches(self) -> int:
        return (self.size // self.patch) ** 2


class CacheSpec(ViewSpec):
    """What a cache holds and how. The manifest stores it."""

    views: int = Field(8, ge=1, le=9999)
    """Augmented views of each image. Raise it later to grow the cache."""
    masked_views: int = Field(0, ge=0, le=16)
    """Masks for each record, stored with the teacher's tokens under them."""
    codec: CodecName = "int8"
    """How tokens are stored: about 8, 16 or 3 bits a value."""
    error_budget: float = Field(0.018, ge=1e-4, le=0.25)
    """Largest relative squared error of a record, for the compact codec."""
    format: FormatName = "zarr"
    """The container."""
    shard_records: int | None = Field(None, ge=1, le=65536)
    """Records in a shard. Default: about 128 MB of tokens."""


class Windows(Settings):
    window: int | None = Field(None, ge=0, le=16384)
    """Cut large images into windows of this side; 0 keeps them whole. Default: --size, for tiles and slides."""

    @field_validator("window")
    @classmethod
    def _is_large_enough(cls, side: int | None) -> int | None:
        if side and side < 16:
            raise ValueError("a window needs 16 pixels a side or more")
        return side


class BuildSettings(Loading, Windows, CacheSpec):
    teacher: Name
    """A name such as dinov2_vitb14, a timm name, or local weights."""
    images: Names = Field(min_length=1)
    """A folder of images, a description, or KIND:FOLDER[:SPLIT]. Repeat for several."""
    out: Location | None = None
    """The cache's folder. Default: cache-TEACHER."""
    spec: Name | None = None
    """A named spec or a YAML file of these settings. Options override it."""
    limit: int | None = Field(None, ge=1)
    """Use only N images, from all over the folders. Raise it later to grow the cache."""
    disk_budget: ByteSize | None = None
    """Pick the codec and views that fit this size, such as 500GB."""
    skip_unreadable: bool = False
    """Leave out unreadable images and record them, instead of stopping."""
    batch_size: int | None = Field(None, ge=1, le=4096)
    """Most views in one teacher pass. Default: by the device and the view's size."""

    @model_validator(mode="before")
    @classmethod
    def _apply_spec(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {**read_spec(str(values["spec"])), **values} if values.get("spec") else values

    @model_validator(mode="after")
    def _budget_needs_compact(self) -> Self:
        unused = "error_budget" in self.model_fields_set and self.codec != "compact"
        if unused and not (self.disk_budget or (self.spec and "error_budget" in read_spec(self.spec))):
            raise ValueError("--error-budget applies to --codec compact only")
        return self

    @property
    def folder(self) -> Path:
        return self.out or Path(f"cache-{Path(self.teacher).stem}")


def named_specs() -> dict[str, Path]:
    files = resources.files("gkd_cache_specs").iterdir()
    return {file.name.removesuffix(".yaml"): Path(str(file)) for file in files if file.name.endswith(".yaml")}


def read_spec(name: str) -> dict[str, Any]:
    named = named_specs()
    path = Path(name).expanduser()
    if not path.is_file():
        if name not in named:
            known = ", ".join(sorted(named))
            raise GkdError(f"--spec {name} is not a file or one of {known}.{suggestion(name, named)}")
        path = named[name]
    return {key.replace("-", "_"): value for key, value in read_yaml(path).items()}


class InfoSettings(Settings):
    cache: Name
    """The cache's folder or URL."""


class VerifySettings(Loading, InfoSettings):
    live: int = Field(0, ge=0)
    """Also compare this many records with the live teacher."""
    repair: bool = False
    """Rebuild what is missing or damaged. Shards need the teacher and the source images."""
    teacher: Name | None = None
    """Where the teacher's weights are now, if they have moved."""
    images: Names = ()
    """Where the source images are now, if they have moved."""
    spec: Name | None = None
    """The settings that the cache was built with, as for build. Only to rebuild a lost manifest that has no spare."""


class ConvertSettings(InfoSettings):
    out: Location
    """The new cache's folder."""
    format: FormatName | None = None
    """The new container. Default: unchanged."""
    codec: CodecName | None = None
    """The new codec. Default: unchanged."""
    error_budget: float | None = None
    """The compact codec's budget. It adds to the error that the cache already has."""
