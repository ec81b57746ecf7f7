"""`gkd`."""

import click

from gkd_offline.errors import some
from gkd_offline.settings.data import CheckSettings
from gkd_offline.settings.tools import DemoSettings, ReportSettings, RunSettings
from gkd_offline.units import human_bytes, human_time

from .options import CONTEXT, make_command
from .printing import Result, show_table

EXAMPLES = 3


def _show_check(result: Result) -> None:
    counts = {**result["classes"], "(ignored)": {"pixels": result["ignored_pixels"], "images": ""}}
    total = max(1, sum(count["pixels"] for count in counts.values()))
    rows = ([name, f"{count['pixels'] / total:.2%}", str(count["images"])] for name, count in counts.items())
    show_table([["class", "pixels", "images"], *rows])
    for folder, count in result["folders"].items():
        click.echo(f"used: {count} files in {folder}")
    for reason, files in result["passed_over"].items():
        click.echo(f"passed over: {files['count']} {reason}, such as {files['examples'][0]}")
    for kind, messages in result["problems"].items():
        if messages:
            click.echo(f"\n{kind.replace('_', ' ')}: {len(messages)}\n  " + "\n  ".join(messages[:EXAMPLES]))
        if len(messages) > EXAMPLES:
            click.echo(f"  and {len(messages) - EXAMPLES} more, which --json lists")
    if unknown := result["unknown"]:
        click.echo("  in all: " + some([f"{value} in {masks} mask(s)" for value, masks in unknown.items()], 20))
    problems = sum(map(len, result["problems"].values()))
    click.echo(f"\n{result['pairs']} pairs ({', '.join(result['splits'])}), {problems} problems.")


def _show_stages(result: Result) -> None:
    rows = [["stage", "status", "disk", "time", "mIoU"]]
    for stage in result["stages"]:
        domains = stage.get("result", {}).get("domains", {})
        scores = ", ".join(f"{name} {domain['miou']:.1f}" for name, domain in domains.items())
        if "val_miou" in stage.get("result", {}):
            scores = f"validation {stage['result']['val_miou']:.1f}"
        rows.append(
            [stage["label"], stage["status"], human_bytes(stage["bytes"]), human_time(stage["seconds"]), scores]
        )
    show_table(rows)
    for stage in result["stages"]:
        if stage["kind"] == "segment" and "result" in stage:
            click.echo(f"{stage['label']}: {stage['folder']}")
    for key in ("note", "report"):
        if key in result:
            click.echo(f"{key.capitalize()}: {result[key]}")


main = click.Group(
    "gkd",
    [
        make_command("demo", "demo", DemoSettings, "Run the whole pipeline on generated scenes.", show=_show_stages),
        make_command(
            "run", "run_recipe", RunSettings, "Run a recipe, reusing finished stages.", "recipe", _show_stages
        ),
        make_command("report", "report", ReportSettings, "Write one HTML file about some runs.", "runs"),
        make_command("check", "check_data", CheckSettings, "List what is wrong with a dataset.", "data", _show_check),
    ],
    context_settings=CONTEXT,
    help="Recipes, reports and dataset checks. See also gkd-cache, gkd-distill and gkd-segment.",
)

if __name__ == "__main__":
    main()
