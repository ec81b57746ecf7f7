"""Click commands from settings classes, so that each option, default and help text is written once."""

import contextlib
import json
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

import gkd_offline
from gkd_offline.devices.allocator import keep_freed_memory
from gkd_offline.errors import GkdError, Interrupted
from gkd_offline.progress import is_first_process
from gkd_offline.settings.base import Settings, flag
from gkd_offline.settings.signatures import ordered_fields, types_in

from .printing import Result, show_facts

CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 110}


def _parameter(name: str, field: FieldInfo, positional: bool) -> click.Parameter:
    """Values stay text here. The settings class converts and checks them, as it does for Python callers."""
    types = list(types_in(field.annotation))
    many = _takes_many(field)
    if positional:
        return click.Argument([name], nargs=-1 if many else 1, required=True)
    text = field.description or ""
    if bool in types:
        switch = flag(name) if field.default is False else f"{flag(name)}/--no-{flag(name)[2:]}"
        return click.Option(
            [switch], is_flag=True, multiple=True, help=text + " Default: on." * (field.default is True)
        )
    if field.is_required():
        text += " Required."
    elif field.default not in (None, ()):
        text += f" Default: {field.default[0] if many else field.default}."
    choices = [value for kind in types if get_origin(kind) is Literal for value in get_args(kind)]
    metavar = "|".join(choices) or ("N" if int in types else "X" if float in types else name.upper())
    return click.Option([flag(name)], multiple=True, metavar=metavar, help=text)


def _takes_many(field: FieldInfo) -> bool:
    return any(get_origin(kind) is tuple for kind in types_in(field.annotation))


def _given(options: dict[str, Any], settings: type[Settings]) -> dict[str, Any]:
    """Every option is parsed as repeatable, because click would keep the last of two values without a word."""
    given = {key: values for key, values in options.items() if values != ()}
    for key, values in given.items():
        if isinstance(values, tuple) and not _takes_many(settings.model_fields[key]):
            if len(set(values)) > 1:
                raise GkdError(f"{flag(key)} takes one value, and is given as {' and as '.join(map(str, values))}.")
            given[key] = values[0]
    return given


def current_settings() -> Any:
    """Those of the command whose result is being shown."""
    return click.get_current_context().obj


def make_command(
    name: str,
    function: str,
    settings: type[Settings],
    summary: str,
    positional: str | None = None,
    show: Callable[[Result], None] = show_facts,
) -> click.Command:
    """A command that calls `gkd_offline.<function>`. It fails if the result says that it is not `ok`."""

    def run(as_json: bool, **options: Any) -> None:
        logger = logging.getLogger("gkd_offline")
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
        logger.setLevel(logging.INFO if is_first_process() else logging.WARNING)
        try:
            # Before torch loads, so that a typing mistake is told at once.
            checked = click.get_current_context().obj = settings.parse(_given(options, settings))
            keep_freed_memory()
            warnings.filterwarnings("ignore", "Image size .* decompression bomb")  # We have a limit of our own.
            with contextlib.redirect_stdout(sys.stderr):
                result = getattr(gkd_offline, function).run(checked)
        except (GkdError, OSError) as error:
            raise click.ClickException(str(error)) from None
        except Interrupted as stop:
            click.echo(str(stop), err=True)
            sys.exit(128 + stop.signal_number)
        if is_first_process():
            click.echo(json.dumps(result, indent=1)) if as_json else show(result)
        if result.get("ok") is False:
            sys.exit(1)

    parameters = [_parameter(key, field, key == positional) for key, field in ordered_fields(settings)]
    parameters.append(click.Option(["--json", "as_json"], is_flag=True, help="Print the result as one JSON document."))
    return click.Command(name, CONTEXT, run, parameters, help=summary)
