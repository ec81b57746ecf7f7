"""`gkd-segment`."""

from pathlib import Path
from statistics import fmean

import click

from gkd_offline.settings.tools import BenchSettings, EvalSettings, ExportSettings, PredictSettings
from gkd_offline.settings.training import SegmentSettings
from gkd_offline.training.record import RUN
from gkd_offline.units import human_bytes

from .options import CONTEXT, current_settings, make_command
from .printing import Result, code_options, show_next, show_table, show_training

_TIMES = {"milliseconds": "ms", "onnx_milliseconds": "ONNX ms", "int8_milliseconds": "int8 ms"}


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def _show_model(result: Result) -> None:
    settings = current_settings()
    show_training(result, settings.out)
    if "val_miou" in result:
        change = f"went from {result['first_val_miou']:.1f} to" if "first_val_miou" in result else "is"
        kept = f", with the weights of step {result['best_step']:,}" if "best_step" in result else ""
        click.echo(f"Validation mIoU {change} {result['val_miou']:.1f}{kept}.")
    if "inference" in result:
        click.echo(f"The model sees images {'whole' if result['inference'] == 'whole' else 'in windows'}.")
    code = code_options([settings.encoder, settings.head, *settings.code])
    show_next("gkd-segment", "eval", "--model", settings.out, *code, "--data", "DATA")


def _show_scores(result: Result) -> None:
    models = result.get("models", [result])
    for model in models:
        _show_classes(model)
    if len(models) > 1:
        _show_comparison(models)
    runs = (Path(model["model"]) for model in models)
    if all((run / RUN).is_file() for run in runs):
        show_next("gkd", "report", *(model["model"] for model in models), *code_options(current_settings().code))


def _show_comparison(models: list[Result]) -> None:
    """Each model's own mean leaves out its own sources. To compare them, all must leave out the same."""
    names = list(models[0]["domains"])
    unseen = [name for name in names if not any(model["domains"][name]["source"] for model in models)]
    rows = [["mIoU", *(name + " (source)" * (name not in unseen) for name in names), "mean"]]
    for model in models:
        scores = {name: domain["miou"] for name, domain in model["domains"].items()}
        mean = fmean(scores[name] for name in unseen) if unseen else None
        rows.append([model["model"], *map(_figure, [*scores.values(), mean])])
    show_table(rows)


def _show_classes(result: Result) -> None:
    domains = result["domains"].values()
    names = dict.fromkeys(name for domain in domains for name in domain["iou"])
    rows = [[name, *(_figure(domain["iou"].get(name)) for domain in domains)] for name in names]
    header = [result["model"], *(name + " (source)" * own["source"] for name, own in result["domains"].items())]
    show_table([header, *rows, ["mIoU", *(_figure(domain["miou"]) for domain in domains)]])
    only_sources = ", on source domains alone" * all(domain["source"] for domain in domains)
    click.echo(f"\nMean mIoU: {result['mean_miou']:.1f}{only_sources}\n")


def _show_masks(result: Result) -> None:
    if result["written"]:
        click.echo(f"Wrote {result['out']} for {result['written']:,} of {result['images']:,} images.")
    else:
        click.echo(f"Nothing to do: {result['out']} already holds all {result['images']:,} masks.")
    if result.get("labelled") is not None:
        click.echo(f"{result['labelled']:.1%} of the new masks' pixels were sure enough to be labelled.")
    if "labelled" in result:
        show_next("gkd-segment", "train", "--encoder", "NAME", "--data", result["out"], "--out", "RUN")


def _show_export(result: Result) -> None:
    frames = f"frames of {result['size']}" if result["size"] else "one window"
    file = f"{result['out']} ({human_bytes(result['bytes'])}, {result['precision']})"
    click.echo(f"Wrote {file}: {frames} to {result['output']}.")
    pictures = f"{result['checked_on']} {'real' if result['real_pictures'] else 'generated'} pictures"
    click.echo(f"It agrees with torch on {result['agreement']:.2%} of the pixels of {pictures}.")
    if result["size"]:
        show_next("gkd-segment", "bench", "--model", result["out"], "--size", result["size"])
    else:
        click.echo("With --size WxH, the file would take whole frames and resize them itself.")


def _show_costs(result: Result) -> None:
    models = result["models"]
    times = [key for key in _TIMES if any(key in model for model in models)]
    rows = [["model", "parameters", "size", *(_TIMES[key] for key in times), *["fits"] * bool(result["budget"])]]
    for model in models:
        is_resized = "encoder" not in model and "image_size" in model and current_settings().image_size
        name = model["model"] + (f" at {model['image_size']}" if is_resized else "")
        weights = f"{model['parameters'] / 1e6:.3g} M" if model["parameters"] else "-"
        fits = ["yes" if model["fits"] else "no"] if result["budget"] else []
        rows.append([name, weights, human_bytes(model["bytes"]), *(_figure(model.get(key)) for key in times), *fits])
    show_table(rows)
    click.echo(
        f"\nMedian times for a frame of {result['size']}, on {result['device']} with {result['threads']} thread(s)."
    )
    if fitting := [model for model in models if model.get("fits") and "encoder" in model]:
        largest = max(fitting, key=lambda model: model["milliseconds"])
        click.echo(f"Next: gkd-segment train {largest['model']} --inference whole --data DATA --out RUN")
    elif result["budget"] and not any(model["fits"] for model in models):
        click.echo(f"None fits {result['budget']:g} ms. Try --int8, a smaller --image-size, or fewer --blocks.")


main = click.Group(
    "gkd-segment",
    [
        make_command("train", "train_segmenter", SegmentSettings, "Train a segmenter on labels.", show=_show_model),
        make_command("eval", "evaluate", EvalSettings, "Score models on each domain and class.", show=_show_scores),
        make_command("predict", "predict", PredictSettings, "Write a mask for each image.", show=_show_masks),
        make_command("export", "export_onnx", ExportSettings, "Write a model as one ONNX file.", show=_show_export),
        make_command("bench", "bench", BenchSettings, "Time models, trained or not.", show=_show_costs),
    ],
    context_settings=CONTEXT,
    help="Train, score, use and export segmenters.",
)

if __name__ == "__main__":
    main()
