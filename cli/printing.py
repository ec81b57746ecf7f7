"""Results as text for people."""

from typing import Any

import click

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


def show_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        click.echo("  ".join([first.ljust(widths[0]), *cells]).rstrip())
