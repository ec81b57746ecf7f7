"""`gkd-segment`."""

import click

from gkd_offline.settings.tools import EvalSettings, ExportSettings, PredictSettings
from gkd_offline.settings.training import SegmentSettings

from .options import CONTEXT, make_command
from .printing import Result, show_table


def _show_scores(result: Result) -> None:
    domains = result["domains"]
    scores = {
        name: [domain["iou"][name] for domain in domains.values()] for name in next(iter(domains.values()))["iou"]
    }
    rows = [*scores.items(), ("mIoU", [domain["miou"] for domain in domains.values()])]
    header = ["", *(name + " (source)" * domain["source"] for name, domain in domains.items())]
    show_table([header, *([name, *("-" if v is None else f"{v:.1f}" for v in values)] for name, values in rows)])
    click.echo(f"\nMean mIoU: {result['mean_miou']:.1f}")


main = click.Group(
    "gkd-segment",
    [
        make_command("train", "train_segmenter", SegmentSettings, "Train a head on a frozen encoder."),
        make_command("eval", "evaluate", EvalSettings, "Score a model on each domain and class.", show=_show_scores),
        make_command("predict", "predict", PredictSettings, "Write a mask for each image."),
        make_command("export", "export_onnx", ExportSettings, "Write a model as one ONNX file."),
    ],
    context_settings=CONTEXT,
    help="Train, score, use and export segmenters.",
)

if __name__ == "__main__":
    main()
