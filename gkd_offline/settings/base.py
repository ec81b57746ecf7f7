"""What all settings share, and the decorator that turns a stage into a public function."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from gkd_offline.errors import GkdError, suggestion


def _many(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _home(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value


def _local(value: Any) -> Any:
    if "://" in str(value):
        raise ValueError("this must be a local path, not a URL")
    return _home(value)


Name = Annotated[str, Field(min_length=1), BeforeValidator(_home)]
"""A name, a URL or a path."""
Names = Annotated[tuple[Name, ...], BeforeValidator(_many)]
Location = Annotated[Path, BeforeValidator(_local)]
Many = BeforeValidator(_many)
Precision = Literal["auto", "fp16", "bf16", "fp32"]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Settings(BaseModel):
    """Strict, immutable settings. A field's docstring is its `--help` text."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True, allow_inf_nan=False
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise GkdError(" ".join(cls._explain(problem) for problem in error.errors()[:5])) from None

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if not problem["loc"]:
            return f"{message}."
        key = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden" and len(problem["loc"]) == 1:
            return f"Unknown setting '{key}'.{suggestion(key, cls.model_fields)}"
        if problem["type"] == "missing":
            return f"{flag(key)} is required."
        return f"{flag(key)} {str(problem['input'])[:80]}: {message}."


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


class Compute(Settings):
    precision: Precision = "auto"
    """Arithmetic. auto: fp16 on CUDA, bf16 on a CPU that has it, else fp32."""


class Loading(Compute):
    workers: int | None = Field(None, ge=0, le=256)
    """Loader processes. Default: by the number of cores."""


S = TypeVar("S", bound=Settings)
R = TypeVar("R")


class Command(Generic[S, R]):
    """A stage as a public function: keyword arguments in, validated settings to the stage."""

    def __init__(self, settings: type[S], run: Callable[[S], R], positional: str | None) -> None:
        functools.update_wrapper(self, run)
        self.settings, self.run, self.positional = settings, run, positional

    @property
    def __signature__(self) -> inspect.Signature:
        self.settings.model_rebuild()
        return inspect.signature(self.settings).replace(return_annotation=inspect.Signature.empty)

    def __call__(self, *first: Any, **options: Any) -> R:
        if first:
            if self.positional is None or len(first) > 1 or self.positional in options:
                raise TypeError(f"{self.run.__name__}() takes its settings as keyword arguments")
            options[self.positional] = first[0]
        return self.run(self.settings.parse(options))


def command(settings: type[S], positional: str | None = None) -> Callable[[Callable[[S], R]], Command[S, R]]:
    return lambda run: Command(settings, run, positional)
