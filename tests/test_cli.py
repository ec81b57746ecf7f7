import inspect
import shlex
import subprocess
import sys

import pytest

import gkd_offline as gkd
from tests.helpers import PROGRAMS, cli, cli_json

COMMANDS = [
    [name, *sub]
    for name, program in PROGRAMS.items()
    for sub in [[key] for key in getattr(program, "commands", ())] or [[]]
]


@pytest.mark.parametrize("line", COMMANDS, ids=" ".join)
def test_every_option_is_explained(line):
    command = PROGRAMS[line[0]].commands[line[1]] if line[1:] else PROGRAMS[line[0]]
    assert all(
        len(option.help.split("Default")[0]) > 10 for option in command.params if option.param_type_name == "option"
    )
    assert "--json" in cli(*line, "--help").stdout


def test_help_and_info_load_no_heavy_library(cache):
    code = f"""
import sys
from gkd_cli import cache, distill, main, segment
cache.main(["info", {str(cache)!r}], standalone_mode=False)
distill.main(["--help"], standalone_mode=False)
assert not {{"torch", "numpy", "timm"}} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_python_functions_show_their_settings():
    assert inspect.signature(gkd.build_cache).parameters["views"].default == 8
    assert all(getattr(gkd, name).__doc__ for name in gkd.__all__)
    with pytest.raises(gkd.GkdError, match="Did you mean 'steps'"):
        gkd.distill(cache="c", step=3)


def test_only_the_teacher_and_the_images_are_needed(tmp_path, teacher, student, scenes, monkeypatch):
    monkeypatch.chdir(tmp_path)
    info = cli_json("gkd-cache", "precompute", "--teacher", teacher, "--images", scenes / "images/00000.jpg")
    assert (info["size"], info["patch"], info["views"], info["codec"], info["format"]) == (512, 16, 8, "int8", "zarr")
    assert cli_json("gkd-distill", "--cache", "cache-teacher", "--student", student, "--no-warm-start")["steps"] == 5
    assert (tmp_path / "runs/student/encoder/config.json").exists()


def test_training_ends_with_its_gain_and_the_next_command(tmp_path, cache, student, scenes):
    line = ["--cache", cache, "--student", student, "--steps", 2, "--batch-size", 2, "--out", tmp_path / "a b"]
    first, again, result = cli("gkd-distill", *line), cli("gkd-distill", *line), cli_json("gkd-distill", *line)
    assert first.stdout.startswith("Trained")
    assert again.stdout.startswith("Nothing to do")
    assert f"went from {result['first_error']:.3f} to {result['held_out_error']:.3f}" in first.stdout
    following = shlex.split(first.stdout.split("Next: ")[1].replace("DATA", str(scenes)))
    following += ["--head", "linear", "--crop", 32, "--steps", 2]
    trained, result = cli(*following), cli_json(*following)
    assert f"{result['val_miou']:.1f}, with the weights of step 2" in trained.stdout
    scored = cli(*shlex.split(trained.stdout.split("Next: ")[1].replace("DATA", str(scenes))))
    assert "on source domains alone" in scored.stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gkd-cache build --images {scenes}", "--teacher is required"),
        ("gkd-cache build --teacher dinov2_vitb15 --images {scenes}", "Did you mean 'dinov2_vitb14'"),
        ("gkd-cache build --teacher {teacher} --images nowhere", "nowhere does not exist"),
        ("gkd-cache build --teacher {teacher} --images .", "holds no images"),
        ("gkd-cache build --teacher {teacher} --images {scenes} --size 100", "try --size 96"),
        ("gkd-cache build --teacher {teacher} --images {scenes} --views 0", "--views 0"),
        ("gkd-cache build --teacher {teacher} --images {scenes} --spec prox", "Did you mean 'proxy'"),
        ("gkd-cache build --teacher {teacher} --images {scenes} --error-budget 0.1", "--codec compact"),
        ("gkd-cache convert {cache} --out s3://bucket/cache", "must be a local path"),
        ("gkd-cache info {scenes}", "is not a cache"),
        ("gkd-cache convert {cache} --out {cache}/inner", "outside the cache"),
        ("gkd-distill", "either --cache"),
        ("gkd-distill --cache {cache} --size 64", "--size is for a live teacher"),
        ("gkd-distill --cache {cache} --steps 1 --epochs 1", "not both"),
        ("gkd-distill --cache {cache} --views 9", "more than the 2"),
        ("gkd-segment train --encoder {teacher} --data cityscape:{scenes} --out o", "Did you mean 'cityscapes'"),
        (
            "gkd-segment train --encoder {teacher} --data cityscapes:{scenes} --out o",
            "has no split named train",
        ),
        ("gkd-segment train --encoder {teacher} --data {scenes}/images --out o", "has no masks"),
        ("gkd-segment train --encoder {cache} --data {scenes} --out o", "holds no encoder"),
        ("gkd-segment train --encoder e --data d --out o --label-fraction half", "1/16"),
        ("gkd-segment train --encoder e --data d --out o --teacher t", "needs --unfreeze"),
        ("gkd-segment eval --model {cache} --data {scenes}", "holds no model"),
        ("gkd-segment predict --model a --model b --images i --out o", "--model takes one value"),
        ("gkd-distill --cache {cache} --steps 1 --steps 2", "given as 1 and as 2"),
        ("gkd-distill --cache {cache} --warm-start --no-warm-start", "--warm-start takes one value"),
        ("gkd run own-data --set train=a --set train=b", "train is given two values"),
        ("gkd-segment export --model m --out m.onnx --size 640", "as in 1280x720"),
        ("gkd-segment export --model m --out m.onnx --size 99999x2", "from 1 to 8192"),
        ("gkd-segment export --model m --out m.onnx --image-size 64", "--image-size needs --size"),
        ("gkd-segment export --model m --out m.onnx --int8 --fp16", "not both"),
        ("gkd-segment bench --model m --size 64x48 --head fast", "needs --encoder"),
        ("gkd-segment bench --model m --size 64x48", "holds no model"),
        ("gkd-segment bench --encoder {teacher} --size 64x48 --device gpu", "--device gpu cannot be used"),
        ("gkd report {scenes}", "is not a run"),
        ("gkd run gta5-f2", "Did you mean"),
    ],
)
def test_mistakes_get_a_short_message_and_leave_nothing(tmp_path, monkeypatch, scenes, teacher, cache, line, message):
    monkeypatch.chdir(tmp_path)
    result = cli(*(word.format(scenes=scenes, teacher=teacher, cache=cache) for word in line.split()))
    assert (result.exit_code, result.stdout, list(tmp_path.iterdir())) == (1, "", [])
    assert message in result.stderr
