"""`python -m tests.stub` writes gkd_offline/__init__.pyi, so that editors and mypy see each function's settings."""

import ast
import inspect
import subprocess
import sys
import textwrap
from pathlib import Path

import gkd_offline as gkd

STUB = Path(gkd.__file__).resolve().with_suffix(".pyi")
HEADER = """# Written from the settings classes by `python -m tests.stub`.
from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Literal
"""


def render():
    imports, functions = [], []
    for name in gkd.__all__:
        member = getattr(gkd, name)
        if not hasattr(member, "settings"):
            imports.append(f"from {member.__module__} import {name} as {name}")
            continue
        signature = inspect.signature(member)
        if (returned := signature.return_annotation).__module__.startswith("gkd_offline"):
            imports.append(f"from {returned.__module__} import {returned.__name__}")
        text = str(signature).replace("typing.", "").replace(f"{returned.__module__}.", "")
        functions.append(f'def {name}{text}:\n    """{textwrap.indent(member.__doc__, "    ").strip()}\n    """\n')
    return "\n".join([HEADER, *sorted(set(imports)), "\n__version__: str\n", *functions])


def meaning(source):
    return sorted(map(ast.unparse, ast.parse(source).body))


if __name__ == "__main__":
    STUB.write_text(render())
    for words in (["check", "--fix"], ["format"]):
        subprocess.run([sys.executable, "-m", "ruff", *words, "--quiet", STUB], check=True)
