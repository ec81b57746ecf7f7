"""`python -m benchmarks [PART...]`. It needs no network: weights are random and images are generated."""

import subprocess
import sys
import tempfile
from pathlib import Path

import click

from benchmarks.scaling import scaling
from benchmarks.speed import GROUPS, Speed


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice([*GROUPS, "scaling"]))
@click.option("--tiny", is_flag=True, help="Only check that the parts run. The figures mean nothing.")
def main(parts: tuple[str, ...], tiny: bool) -> None:
    """Time the product beside its baselines. With no PARTS: all but `scaling`, then the GPU tests if there is a GPU."""
    with tempfile.TemporaryDirectory() as folder:
        if groups := [group for group in GROUPS if group in parts or not parts]:
            speed = Speed(Path(folder), tiny)
            for group in groups:
                getattr(speed, group)()
            if speed.gpu and not parts:
                sys.exit(subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu"]).returncode)
        if "scaling" in parts:
            scaling(Path(folder))


if __name__ == "__main__":
    main()
