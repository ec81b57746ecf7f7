"""`gkd-distill`."""

import click

from gkd_offline.settings.training import DistillSettings

from .options import current_settings, make_command
from .printing import Result, code_options, show_next, show_training


def _show_student(result: Result) -> None:
    settings = current_settings()
    show_training(result, settings.folder)
    if "held_out_error" in result:
        change = f"went from {result['first_error']:.3f} to" if "first_error" in result else "is"
        click.echo(f"The feature error on held-out images {change} {result['held_out_error']:.3f} (0 is the teacher).")
    encoder = "--encoder", settings.folder, *code_options([settings.student, *settings.code])
    show_next("gkd-segment", "train", *encoder, "--data", "DATA", "--out", f"{settings.folder}-model")


main = make_command(
    "gkd-distill", "distill", DistillSettings, "Distil a student from a cache or a live teacher.", show=_show_student
)

if __name__ == "__main__":
    main()
