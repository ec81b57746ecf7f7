"""The manual's examples run, in one folder, with tiny models and lengths in place of the real ones."""

import re
import shlex
import shutil
from pathlib import Path

import gkd_offline as gkd
from gkd_offline.encoders import weights
from gkd_offline.settings.base import Settings
from tests.helpers import ROOT, cli, examples
from tests.test_cli import COMMANDS

PAGES = [
    "quick-start",
    "own-data",
    "cache",
    "format",
    "training",
    "datasets",
    "recipes",
    "paper",
    "commands",
    "extending",
    "deploy",
]
TOY = {
    "BuildSettings": {"size": 32, "patch": 8, "workers": 0},
    "DistillSettings": {"steps": 1, "epochs": None, "batch_size": 2},
    "SegmentSettings": {"steps": 1, "crop": 32, "blocks": None, "image_size": 32},
}


def test_examples_run(tmp_path, monkeypatch, teacher, student, scenes, dusk, layouts):
    monkeypatch.chdir(tmp_path)
    for name, source in {"photos": layouts / "imagenet", "train": scenes, "test": dusk, "data": layouts}.items():
        (tmp_path / name).symlink_to(source)
    shutil.copy(dusk / "images/00000.jpg", "street.jpg")
    parse = Settings.parse.__func__

    def tiny(name, pretrained):
        return weights._from_folder(Path(teacher if "dinov2" in name else student), pretrained)

    monkeypatch.setattr(weights, "_from_registry", tiny)
    monkeypatch.setattr(Settings, "parse", classmethod(lambda cls, v: parse(cls, {**v, **TOY.get(cls.__name__, {})})))
    ran = 0
    for page in PAGES:
        for language, code in examples(page):
            if language == "yaml":
                (tmp_path / "trial.yaml").write_text(code)
            elif code.startswith("# my_"):
                (tmp_path / code.split()[1]).write_text(code)
            elif language == "python":
                exec(code, {})
            for line in code.splitlines() if language == "sh" else ():
                result = cli(*shlex.split(line))
                assert result.exit_code == 0, (line, result.stderr)
                ran += 1
    assert ran >= 20


def test_links_resolve_and_every_command_is_listed():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page.name, target)
    listed = (ROOT / "docs/commands.md").read_text("utf-8")
    assert all(f"{line[-1]}`" in listed for line in COMMANDS)
    assert all(name in listed for name in gkd.__all__ if name != "Interrupted")
