"""The manual's own loss, head and student."""

import runpy
import shutil
import sys
from functools import partial

import pytest
import torch

import gkd_offline as gkd
from gkd_offline.own_code import identify
from tests.helpers import examples, metrics, noise, same_weights, save_image, stopping_at, weights


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _, code in examples("extending"):
        if code.startswith("# my_"):
            assert len(code.splitlines()) < 30
            (tmp_path / code.split()[1]).write_text(code)


@pytest.mark.parametrize(
    "option", [{"loss": "my_loss.py:Cosine"}, {"student": "my_student.py:Tiny"}, {"head": "my_head.py:TwoLayers"}]
)
def test_each_part_trains_and_resumes(tmp_path, files, distill, segment, option):
    train, file = (segment, "head.safetensors") if "head" in option else (distill, "encoder/model.safetensors")
    with stopping_at(2):
        train(tmp_path / "broken", **option)
    source = tmp_path / next(iter(option.values())).partition(":")[0]
    source.write_text((code := source.read_text()).replace("super()", "self.new = 1; super()"))
    with pytest.raises(gkd.GkdError, match="other settings"):
        train(tmp_path / "broken", **option)
    source.write_text(f"# A comment is no change.\n{code}")
    resumed, unbroken = (weights(train(tmp_path / name, **option), file) for name in ("broken", "unbroken"))
    assert same_weights(resumed, unbroken)
    assert not same_weights(resumed, weights(train(tmp_path / "untrained", **option, steps=0), file))


def test_a_class_an_instance_and_a_module_give_what_the_file_does(tmp_path, files, distill, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    cosine = runpy.run_path("my_loss.py")["Cosine"]
    first, *others = (
        weights(distill(tmp_path / str(number), loss=loss))
        for number, loss in enumerate(["my_loss.py:Cosine", "my_loss:Cosine", cosine])
    )
    assert all(same_weights(first, other) for other in others)
    before = (instance := cosine(32, 48)).project.weight.clone()
    assert weights(distill(tmp_path / "instance", loss=instance)).keys() == first.keys()
    assert torch.equal(instance.project.weight, before)
    del sys.modules["my_loss"]


def test_loading_imports_only_what_the_user_hands_over(tmp_path, files, distill, segment):
    code = ["my_student.py:Tiny", "my_head.py:TwoLayers"]
    run = segment(tmp_path / "run", encoder=distill(tmp_path / "tiny", student=code[0]), head=code[1], code=code[0])
    for name in ("my_student.py", "my_head.py"):
        shutil.move(name, f"moved_{name}")
        (tmp_path / name).write_text("open('ran', 'w')")
    moved = [f"moved_{part}" for part in code]
    for given, missing in (([], "Tiny"), (moved[:1], "TwoLayers")):
        with pytest.raises(gkd.GkdError, match=f"--code FILE.py:{missing}"):
            gkd.load_model(run, code=given)
    assert gkd.load_model(run, code=moved)(save_image(tmp_path / "a.png", noise())).shape == (24, 32)
    assert not (tmp_path / "ran").exists()


def test_a_recipe_hands_classes_on_and_reruns_what_an_edit_touches(tmp_path, files, cache, scenes):
    (tmp_path / "own.yaml").write_text(f"""
stages:
  encoder: {{run: distill, cache: '{cache}', student: 'my_student.py:Tiny', loss: 'my_loss.py:Cosine', steps: 1}}
  model: {{run: segment, encoder: $encoder, head: 'my_head.py:TwoLayers', data: '{scenes}', crop: 32, steps: 1}}
  scores: {{run: eval, model: $model, data: '{scenes}'}}
""")
    assert [stage["status"] for stage in gkd.run_recipe("own.yaml")["stages"]] == ["ran"] * 3
    (head := tmp_path / "my_head.py").write_text(head.read_text().replace("128", "8"))
    assert [stage["status"] for stage in gkd.run_recipe("own.yaml")["stages"]] == ["reused", "ran", "ran"]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("", {"loss": "qsdd"}, "Did you mean 'qsd'"),
        ("", {"loss": "absent.py:Mine"}, "absent.py does not exist"),
        ("", {"loss": "absent:Mine"}, "no module absent"),
        ("class Mina: pass", {}, "no class Mine. Did you mean 'Mina'"),
        ("class Mine(", {}, "SyntaxError"),
        ("x = 1\n1 / 0", {}, r"ZeroDivisionError.*bad\.py, line 2"),
        ("class Mine: pass", {}, "TypeError"),
        ("from torch import nn\nclass Mine(nn.Identity):\n def forward(self, s, t): return s", {}, "one number"),
        ("", {"loss": "cwd", "cls_weight": 2}, "--cls-weight does not apply"),
        ("", {"loss": "cwd", "mask_ratio": 0.2}, "--mask-ratio does not apply"),
    ],
)
def test_mistakes_are_named(tmp_path, files, distill, source, options, message):
    (tmp_path / "bad.py").write_text(source)
    with pytest.raises(gkd.GkdError, match=message):
        distill(tmp_path / "run", **{"loss": "bad.py:Mine", **options})


def test_batch_norm_is_judged_as_it_will_train(tmp_path, files, distill):
    (source := tmp_path / "my_student.py").write_text(source.read_text().replace("GroupNorm(4, ", "BatchNorm2d("))
    first, *_, last = metrics(distill(tmp_path / "run", student="my_student.py:Tiny", steps=20))
    assert last["held_out_error"] < 1.5 * first["held_out_error"]


def test_code_typed_at_a_prompt_and_an_instances_values_tell_runs_apart():
    def typed(factor):
        exec(f"class Mine:\n def __call__(self, x): return [{factor} * y for y in x]", space := {"__name__": "prompt"})
        return space["Mine"]

    instances = [typed(1)(), typed(1)()]
    for instance, layers in zip(instances, ([1, 2], [5, 9]), strict=True):
        instance.layers = layers
    parts = [typed(1), typed(2), *instances, partial(typed(1), a=1), partial(typed(1), a=2)]
    assert len(set(map(identify, [*parts, typed(1)]))) == len(parts)


def test_a_mended_bug_leaves_the_folder_usable_and_an_edited_encoder_is_refused(tmp_path, files, segment):
    code = (head := tmp_path / "my_head.py").read_text()
    options = {"head": "my_head.py:TwoLayers", "encoder": "my_student.py:Tiny", "unfreeze": True, "val_fraction": 0}
    head.write_text(code.replace("features.patches", "features.tokens"))
    with pytest.raises(RuntimeError):
        segment(tmp_path / "run", **options)
    head.write_text(code)
    with stopping_at(1):
        segment(tmp_path / "run", **options)
    (student := tmp_path / "my_student.py").write_text(student.read_text().replace("GELU", "Tanh"))
    with pytest.raises(gkd.GkdError, match="content of --code"):
        segment(tmp_path / "run", **options)


def test_repeating_a_finished_fit_gives_the_trained_method(tmp_path, cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cache").symlink_to(cache)
    exec(examples("extending")[-1][1], space := {})
    method = space["ClsFromPatches"](gkd.open_cache("cache"))
    assert gkd.fit(method, gkd.Schedule(steps=20, batch_size=8, lr=1e-3), "runs/cls")["already_finished"]
    assert same_weights(method.state_dict(), weights("runs/cls", "weights.safetensors"))
