"""What `gkd-cache` prints last."""

import shlex

from tests.helpers import cli, cli_json


def lines(*arguments):
    result = cli(*arguments)
    assert result.exit_code == 0, result.stderr
    return result.stdout.splitlines()


def next_command(printed):
    return shlex.split(printed[-1].removeprefix("Next: "))


def test_each_command_ends_with_its_result_and_a_next_command_that_runs(tmp_path, teacher, scenes, dusk):
    out = tmp_path / "Bob's $cache; 1"
    options = ["--teacher", teacher, "--images", scenes, "--images", dusk, "--size", 32, "--patch", 8, "--out", out]
    options += ["--format", "hdf5", "--workers", 0, "--skip-unreadable"]
    planned = lines("gkd-cache", "plan", *options, "--views", 1)
    assert planned[0].startswith("16 records (16 images x 1 views) in int8 take about")
    built = lines(*next_command(planned))
    assert (len(built), built[0]) == (3, f"Wrote {out}.")
    assert lines(*next_command(planned)) == [f"Nothing to do: {out} is already complete.", *built[1:]]
    assert lines("gkd-cache", "plan", *options, "--views", 1)[-1].startswith("Nothing to do")
    assert lines("gkd-cache", "build", *options, "--views", 3)[0] == f"Added 32 records to {out}."
    assert next_command(built) == ["gkd-distill", "--cache", str(out)]
    convert = ["gkd-cache", "convert", out, "--out", tmp_path / "new", "--codec", "fp16"]
    assert lines(*convert)[0] == f"Wrote {tmp_path / 'new'}."
    assert lines(*convert)[0].startswith("Nothing to do")
    assert cli_json(*convert) == {**cli_json("gkd-cache", "info", tmp_path / "new"), "new_records": 0}
