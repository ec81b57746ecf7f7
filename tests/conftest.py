import functools
import logging

import pytest
from hypothesis import settings

import gkd_offline as gkd
from gkd_offline.data.synthetic import write_scenes
from tests.helpers import tiny_vit
from tests.layouts import write_layouts

pytest_plugins = ["tests.stand_in.plugin"]
settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture
def caplog(caplog, monkeypatch):
    """A command that an earlier test ran has kept the package's log to itself."""
    monkeypatch.setattr(logging.getLogger("gkd_offline"), "propagate", True)
    return caplog


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("session")


@pytest.fixture(scope="session")
def teacher(home):
    return tiny_vit(home / "teacher", 48, seed=1)


@pytest.fixture(scope="session")
def student(home):
    return tiny_vit(home / "student", 32, seed=2)


@pytest.fixture(scope="session")
def scenes(home):
    return write_scenes(home / "scenes", 12, (64, 48), seed=0)


@pytest.fixture(scope="session")
def dusk(home):
    return write_scenes(home / "dusk", 4, (70, 50), seed=1, dusk=True)


@pytest.fixture(scope="session")
def build_options(teacher, scenes):
    return {"teacher": teacher, "images": str(scenes), "size": 32, "patch": 8, "views": 2, "shard_records": 5}


@pytest.fixture(scope="session")
def build(build_options):
    def build(out, **options):
        gkd.build_cache(**{**build_options, "workers": 0, "precision": "fp32", "out": out, **options})
        return out

    return build


@pytest.fixture(scope="session")
def cache(home, build):
    return build(home / "cache", masked_views=2)


@pytest.fixture(scope="session")
def distill(cache, student):
    def distill(out, **options):
        source = {} if "teacher" in options else {"cache": cache}
        gkd.distill(
            **{**source, "student": student, "steps": 4, "batch_size": 4, "precision": "fp32", "out": out, **options}
        )
        return out

    return distill


@pytest.fixture(scope="session")
def encoder(home, distill):
    return distill(home / "encoder")


@pytest.fixture(scope="session")
def segment(encoder, scenes):
    def segment(out, **options):
        defaults = {"encoder": encoder, "data": scenes, "head": "linear", "crop": 32, "steps": 3, "batch_size": 2}
        gkd.train_segmenter(**{**defaults, "out": out, **options})
        return out

    return segment


@pytest.fixture(scope="session")
def model(home, segment):
    """A trained model for each head, made on first use."""
    steps = {"linear": 150, "fast": 60, "mask2former-lite": 80, "mask2former": 4}
    return functools.cache(lambda head="linear": segment(home / head, head=head, steps=steps[head]))


@pytest.fixture(scope="session")
def layouts(home):
    return write_layouts(home / "layouts")
