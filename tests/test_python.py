"""The package as a library."""

import pydoc
import subprocess
import sys
from importlib import metadata

import gkd_offline as gkd
from tests import stub


def test_help_shows_each_setting_with_its_meaning():
    text = pydoc.render_doc(gkd.distill, renderer=pydoc.plaintext)
    assert "steps: int | None = None" in text
    assert "steps: Optimiser steps." in text
    assert gkd.__version__ == metadata.version("gkd-offline")


def test_the_stub_for_editors_is_up_to_date():
    assert stub.meaning(stub.STUB.read_text()) == stub.meaning(stub.render()), "run `python -m tests.stub`"


def test_importing_and_loading_a_model_leave_the_process_as_it_was(model, scenes):
    """The libraries are imported first: what they do on import is not ours to undo."""
    code = f"""
import ctypes, logging, os, random, warnings
import numpy, timm, torch
from PIL import Image

def state():
    levels = {{name: log.level for name, log in logging.root.manager.loggerDict.items() if getattr(log, "level", 0)}}
    generators = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    settings = torch.get_num_threads(), torch.is_grad_enabled(), Image.MAX_IMAGE_PIXELS, dict(os.environ)
    return list(warnings.filters), levels, logging.root.level, list(logging.root.handlers), generators, settings

tuned, open_library = [], ctypes.CDLL
ctypes.CDLL = lambda name, *rest, **more: tuned.append(name) or open_library(name, *rest, **more)
before = state()
import gkd_offline
gkd_offline.load_model({str(model())!r})({str(scenes / "images/00000.jpg")!r})
assert None not in tuned, "malloc"
assert [a == b for a, b in zip(before, state())] == [True] * 6, [a == b for a, b in zip(before, state())]
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
