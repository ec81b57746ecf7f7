"""`gkd-cache`."""

import click

from gkd_offline.settings.cache import BuildSettings, ConvertSettings, InfoSettings, VerifySettings

from .options import CONTEXT, make_command
from .printing import Result


def _show_verdict(result: Result) -> None:
    for shard in result["repaired"]:
        click.echo(f"Repaired {shard}.")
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
        make_command("build", "build_cache", BuildSettings, "Run a teacher once and store its features."),
        make_command("precompute", "build_cache", BuildSettings, "The same as build."),
        make_command("plan", "plan_cache", BuildSettings, "Predict a build's disk, time and break-even."),
        make_command("info", "cache_info", InfoSettings, "Describe a cache.", "cache"),
        make_command("verify", "verify_cache", VerifySettings, "Check or repair a cache.", "cache", _show_verdict),
        make_command("convert", "convert_cache", ConvertSettings, "Change a cache's container or codec.", "cache"),
    ],
    context_settings=CONTEXT,
    help="Build and look after caches of teacher features.",
)

if __name__ == "__main__":
    main()
