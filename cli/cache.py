"""`gkd-cache`."""

import shlex

import click

from gkd_offline.settings.base import flag
from gkd_offline.settings.cache import BuildSettings, ConvertSettings, InfoSettings, VerifySettings
from gkd_offline.units import human_bytes, human_time

from .options import CONTEXT, make_command
from .printing import Result

_LIMITS = {
    "teacher": "The teacher sets the pace.",
    "views": "Making views sets the pace.",
    "writing": "Writing shards sets the pace.",
    "cores": "Making views and writing shards take every core, which sets the pace.",
}


def _counts(result: Result) -> str:
    return f"{result['records']:,} records ({result['images']:,} images x {result['views']} views) in {result['codec']}"


def _show_cache(result: Result) -> None:
    new, folder = result["new_records"], result["cache"]
    if not new:
        click.echo(f"Nothing to do: {folder} is already complete.")
    else:
        click.echo(f"Wrote {folder}." if new == result["records"] else f"Added {new:,} records to {folder}.")
    click.echo(f"It holds {_counts(result)} as {result['format']}, and takes {human_bytes(result['bytes'])}.")
    if result["skipped_images"]:
        click.echo(f"Unreadable images left out: {result['skipped_images']:,}.")
    click.echo(f"Next: {shlex.join(['gkd-distill', '--cache', folder])}")


def _show_plan(result: Result) -> None:
    size, free = human_bytes(result["bytes"]), human_bytes(result["free_bytes"])
    click.echo(f"{_counts(result)} take about {size}, and {free} is free.")
    if not result["records_to_build"]:
        click.echo("Nothing to do: the cache has them all.")
        return
    seconds, rate = human_time(result["build_seconds"]), result["records_per_second"]
    click.echo(f"Building {result['records_to_build']:,} records takes about {seconds} on {result['device']}.")
    click.echo(f"{_LIMITS[result['limited_by']]} That is {rate:g} records a second.")
    click.echo(f"The cache costs less than a live teacher after {result['break_even_epochs']:g} epochs.")
    if result["fits"]:
        click.echo(f"Next: {shlex.join(['gkd-cache', 'build', *_given_options()])}")
    else:
        click.echo("It does not fit. Use --codec compact, fewer --views, a --disk-budget, or an --out on another disk.")


def _given_options() -> list[str]:
    """The settings on this command line, as words."""
    words: list[str] = []
    for name, given in click.get_current_context().params.items():
        values = given if isinstance(given, tuple) else [given]
        for value in values if name in BuildSettings.model_fields else ():
            if value:
                words += [flag(name)] if value is True else [flag(name), value]
    return words


def _show_verdict(result: Result) -> None:
    for name in result["repaired"]:
        click.echo(f"Repaired {name}.")
    if "live_error" in result:
        click.echo(f"The worst record differs from the live teacher by {result['live_error']:.3%}.")
    for problem in result["problems"]:
        click.echo(f"Damaged: {problem}.", err=True)
    if result["ok"]:
        click.echo(f"All {result['shards']} shards are whole.")
    elif "live_error" not in result:
        click.echo("Add --repair to rebuild these shards alone.", err=True)


main = click.Group(
    "gkd-cache",
    [
        make_command(
            "build", "build_cache", BuildSettings, "Run a teacher once and store its features.", show=_show_cache
        ),
        make_command("precompute", "build_cache", BuildSettings, "The same as build.", show=_show_cache),
        make_command(
            "plan", "plan_cache", BuildSettings, "Predict a build's disk, time and break-even.", show=_show_plan
        ),
        make_command("info", "cache_info", InfoSettings, "Describe a cache.", "cache"),
        make_command("verify", "verify_cache", VerifySettings, "Check or repair a cache.", "cache", _show_verdict),
        make_command(
            "convert", "convert_cache", ConvertSettings, "Change a cache's container or codec.", "cache", _show_cache
        ),
    ],
    context_settings=CONTEXT,
    help="Build and look after caches of teacher features.",
)

if __name__ == "__main__":
    main()
