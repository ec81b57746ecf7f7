"""Results as text for people."""

import shlex
from collections.abc import Iterable
from typing import Any

import click

from gkd_offline.own_code import is_own
from gkd_offline.units import human_bytes, human_time

Result = dict[str, Any]


def show_facts(result: Result) -> None:
    for key, value in result.items():
        if key in ("folders", "passed_over"):  # They were logged when the files were listed.
            continue
        if key.endswith("bytes"):
            value = human_bytes(value)
        elif key.endswith("seconds"):
            value = human_time(value)
        elif isinstance(value, float):
            value = f"{value:.4g}"
        elif isinstance(value, list):
            value = ", ".join(map(str, value)) or "none"
        click.echo(f"{key.replace('_', ' '):<20} {value}")


def show_next(*words: object) -> None:
    click.echo(f"Next: {shlex.join(map(str, words))}")


def code_options(parts: Iterable[Any]) -> list[str]:
    """What a later command needs in order to load a model that is built on some of these."""
    return [word for part in dict.fromkeys(parts) if is_own(part) for word in ("--code", part)]


def show_training(result: Result, folder: object) -> None:
    if result.get("already_finished"):
        click.echo(f"Nothing to do: {folder} had already finished its {result['steps']:,} steps.")
    else:
        click.echo(f"Trained {folder} for {result['steps']:,} steps in {human_time(result['seconds'])}.")


def show_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        click.echo("  ".join([first.ljust(widths[0]), *cells]).rstrip())
