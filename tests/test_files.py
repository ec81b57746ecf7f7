import os
import stat
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import save_file

from gkd_offline.errors import GkdError
from gkd_offline.files import append_json_line, atomic, parse_yaml, read_json_lines, write_bytes
from gkd_offline.recipes.recipe import read_recipe


def test_a_log_cut_at_any_byte_keeps_its_whole_lines_and_takes_more(tmp_path):
    log, lines = tmp_path / "log.jsonl", [["é.png", "1"], {"step": 12}]
    for line in lines:
        append_json_line(log, line)
    whole = log.read_bytes()
    for cut in range(len(whole) + 1):
        log.write_bytes(whole[:cut])
        kept = lines[: whole[: cut + 1].count(b"\n")]
        assert read_json_lines(log) == kept
        append_json_line(log, ["next"])
        assert read_json_lines(log) == [*kept, ["next"]]


def test_damaged_lines_within_a_log_are_passed_over(tmp_path):
    (log := tmp_path / "log.jsonl").write_bytes(b'[1]\n["a.p["b.png"]\n\0\0\0\0\n\xff\xfe\xfd\n[2]\n')
    assert read_json_lines(log) == [[1], [2]]


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX modes")
@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_written_files_have_the_umasks_mode(tmp_path, umask):
    before = os.umask(umask)
    try:
        with atomic(tmp_path / "file") as file, atomic(tmp_path / "folder") as folder:
            folder.mkdir()
            for path in (file, folder / "file"):
                save_file({"a": torch.ones(1)}, path)
    finally:
        os.umask(before)
    modes = [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("file", "folder/file", "folder")]
    assert modes == [0o666 & ~umask, 0o666 & ~umask, 0o777 & ~umask]


@contextmanager
def room_for(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def save_tensors(path, data):
    with atomic(path) as temporary:
        save_file({"a": torch.tensor(list(data))}, temporary)


@pytest.mark.parametrize("write", [write_bytes, save_tensors, lambda path, data: append_json_line(path, list(data))])
def test_a_full_disk_is_named_and_loses_nothing(tmp_path, write):
    (path := tmp_path / "file").write_bytes(b"[1]\n")
    with pytest.raises(GkdError, match="file is full"), room_for(100):
        write(path, bytes(1000))
    assert (read_json_lines(path), list(tmp_path.iterdir())) == ([[1]], [path])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (
            "[2026-02-30, 2026-01-01, no, On, 010, 1:30, =]",
            ["2026-02-30", "2026-01-01", "no", "On", "010", "1:30", "="],
        ),
        ("[true, False, null, 0, -10, 0.5, 1.0e-4, 40_000]", [True, False, None, 0, -10, 0.5, 1e-4, 40_000]),
        ("{true: 1, null: 2, 1.10: 3, 1: 4}", {"true": 1, "null": 2, "1.10": 3, "1": 4}),
        ("[&a {x: 1}, [&b {<<: *a, x: 2}], {<<: *b, y: 3}]", [{"x": 1}, [{"x": 2}], {"x": 2, "y": 3}]),
    ],
)
def test_yaml_is_read_as_it_was_meant(text, value):
    assert parse_yaml(text, "typed") == value


def test_untyped_yaml_is_all_text():
    found = parse_yaml("[2_10, 1.10, true, null, &a {x: 1}, {<<: *a, y: }]", "typed", typed=False)
    assert found == ["2_10", "1.10", "true", "null", {"x": "1"}, {"x": "1", "y": ""}]


def nested(first, pattern, item, levels=7):
    """Variables v0, v1, ..., each of which names the one before it thirty times."""
    lines = [f"v{n + 1}: &v{n + 1} " + pattern % ",".join([f"{item}v{n}"] * 30) for n in range(levels)]
    return "\n  ".join(["vars:", f"v0: &v0 {first}", *lines])


HARD_YAML = {
    "aliases": (nested("[1]", "[%s]", "*"), "over the limit of 100000 values"),
    "merges": (nested("{a: 1}", "{<<: [%s]}", "*"), "over the limit of 100000 values"),
    "long aliases": (nested("x" * 5000, "[%s]", "*", 2), "or 1 MB"),
    "cycle": ("a: &a [*a]", "contains itself"),
    "brackets": ("a: " + "[" * 500 + "]" * 500, "32 levels"),
    "tag": ("a: !!timestamp soon", "not valid YAML"),
    "digits": ("a: " + "9" * 5000, "not valid YAML"),
    "text variables": (nested("x", "%s", "$"), "8192 characters"),
    "list variables": (nested("[x]", "[%s]", "$"), "10000 entries"),
    "list in text": ("vars: {v0: [a, b], v7: data/$v0}", "several values"),
    "own variable": ("vars: {v7: x$v7}", "refers to itself"),
}


def recipe_with(tmp_path, text, *overrides):
    (path := tmp_path / "recipe.yaml").write_text(f"{text}\nstages: {{cache: {{run: build}}}}")
    return read_recipe(str(path), overrides)


@pytest.mark.parametrize("case", HARD_YAML)
def test_a_vast_or_endless_recipe_is_refused(tmp_path, case):
    text, message = HARD_YAML[case]
    with pytest.raises(GkdError, match=message):
        recipe_with(tmp_path, text).substitute("$v7")


def test_variables_are_filled_in_once(tmp_path):
    assert recipe_with(tmp_path, nested("[]", "[%s]", "$")).substitute("$v7") == []


def test_set_reads_lists_as_files_do(tmp_path):
    assert recipe_with(tmp_path, "vars: {a: 1}", "a=[2026-02-30, 1]").substitute("$a") == ["2026-02-30", 1]
    for value in ("[" * 500, "[&a [*a]]", "[a"):
        with pytest.raises(GkdError, match="--set a, a list"):
            recipe_with(tmp_path, "vars: {a: 1}", f"a={value}")
