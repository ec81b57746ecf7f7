"""What all settings share, and the decorator that turns a stage into a public function."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, ValidationError

from gkd_offline.errors import GkdError, suggestion
from gkd_offline.own_code import name_of
from gkd_offline.settings.signatures import documented, signature_of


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
Code = Annotated[
    Annotated[str, Field(min_length=1)] | Callable[..., Any],
    BeforeValidator(_home),
    PlainSerializer(lambda part: part if isinstance(part, str) else name_of(part)),
]
"""A name, a path, FILE.py:Class, module:Class, or in Python a class or an instance."""
Codes = Annotated[tuple[Code, ...], BeforeValidator(_many)]
Many = BeforeValidator(_many)
Precision = Literal["auto", "fp16", "bf16", "fp32"]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Side = Annotated[int, Field(ge=16, le=16384)]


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

    @property
    def chosen(self) -> frozenset[str]:
        """The settings that were given."""
        return frozenset(key for key in self.model_fields_set if getattr(self, key) is not None)

    def changed(self, *keys: str) -> dict[str, Any]:
        """Those of the settings that differ from their defaults."""
        fields = type(self).model_fields
        return {key: getattr(self, key) for key in keys if getattr(self, key) != fields[key].default}

    def taking(self, **values: Any) -> Self:
        """With values that come from elsewhere, and so do not count as chosen."""
        construct: Callable[..., Any] = type(self).model_construct  # mypy cannot tell that it gives Self.
        return construct(set(self.chosen), **{**dict(self), **values})

    def filled(self, **defaults: Any) -> Self:
        """With these values for the settings that are None."""
        return self.taking(**{key: value for key, value in defaults.items() if getattr(self, key) is None})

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
    workers: int | None = Field(default=None, ge=0, le=256)
    """Loader workers. Default: by the cores and the memory."""


class Trusted(Settings):
    code: Codes = ()
    """A class of your own that a stored model is built on, as FILE.py:Class. Nothing else is ever imported."""


S = TypeVar("S", bound=Settings)
R = TypeVar("R", covariant=True)


class Command(Protocol[R]):
    """A public function. `run` takes settings that have been parsed already."""

    settings: type[Settings]
    run: Callable[[Any], Any]

    def __call__(self, *first: Any, **options: Any) -> R: ...


def command(settings: type[S], positional: str | None = None) -> Callable[[Callable[[S], R]], Command[R]]:
    """Turn a stage into a function whose parameters, defaults and documentation are its settings'."""

    def decorate(run: Callable[[S], R]) -> Command[R]:
        @functools.wraps(run)
        def function(*first: Any, **options: Any) -> R:
            if first:
                if positional is None or len(first) > 1 or positional in options:
                    raise TypeError(f"{run.__name__}() takes its settings as keyword arguments")
                options[positional] = first[0]
            return run(settings.parse(options))

        signature = signature_of(settings, positional, inspect.signature(run).return_annotation)
        vars(function).update(settings=settings, run=run, __signature__=signature)
        function.__doc__ = documented(settings, inspect.getdoc(run) or "")
        return function  # type: ignore[return-value]

    return decorate
