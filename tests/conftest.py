import gc
import hashlib
import importlib
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
from backbone_cache import cache_backbone_outputs
from filelock import FileLock
from helpers import QUICK, reduce_search, write_shapes
from hypothesis import settings
from tiny_encoder import write_encoder, write_texture_encoder

import trainer
from trainer.data.duplicates import alignment
from trainer.encoders import child_process, dinov2, runtime
from trainer.methods.settings import SHARED_KNOBS
from trainer.utils.progress import SILENT

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")
gc.set_threshold(200_000)  # As in `trainer.cli.run`: most objects are long-lived imports.


# The slowest files start first, so that the workers end together. The first file trains the demo's
# models, and the next three do not wait for them.
FIRST_FILES = [
    "test_rejected_shortcuts",
    "test_browser",
    "test_data_verdict",
    "test_durability",
    "test_full_mode",
    "test_user_models",
    "test_reports",
    "test_planted_shortcuts",
    "test_zero_shot",
    "test_training_form",
]


def pytest_collection_modifyitems(items):
    if "PYTEST_XDIST_WORKER" in os.environ:
        ranks = {name: rank for rank, name in enumerate(FIRST_FILES)}
        items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


@pytest.fixture(scope="session", autouse=True)
def job_priority():
    """Run at the background jobs' low priority, since the other worker would starve them."""
    if hasattr(os, "nice"):
        os.nice(max(10 - os.nice(0), 0))


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A directory for all pytest-xdist workers, so that the demo is encoded and trained once."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def session_home(tmp_path_factory, shared):
    """The default home. TEST_BACKBONES may name a directory that keeps its backbones."""
    home = tmp_path_factory.mktemp("home")
    backbones = Path(os.environ.get("TEST_BACKBONES") or shared / "backbones").absolute()
    for name, directory in {"cache": shared / "cache", "backbones": backbones}.items():
        directory.mkdir(parents=True, exist_ok=True)
        (home / name).symlink_to(directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EVENHAND_HOME", str(home))
        for name in ("EVENHAND_TOKEN", "EVENHAND_DATA_ROOTS", "EVENHAND_MODELS"):
            patch.delenv(name, raising=False)
        yield home


@pytest.fixture(scope="session", autouse=True)
def backbone_cache(shared):
    """TEST_CACHE may name a directory that keeps the backbone's outputs between runs."""
    directory = Path(os.environ.get("TEST_CACHE", shared))
    directory.mkdir(parents=True, exist_ok=True)
    run_cached = cache_backbone_outputs(runtime.run_file, directory / "backbone-outputs.sqlite")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "run_file", run_cached)
        yield


@pytest.fixture(scope="session", autouse=True)
def alignment_cache():
    """Align each pair of thumbnails once. Many tables are variants that share their images."""
    align_cropped, alignments = alignment.align_cropped, {}

    def align_cached(thumbnails):
        key = hashlib.sha256(thumbnails.tobytes()).digest()
        if key not in alignments:
            alignments[key] = align_cropped(thumbnails)
        return alignments[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(alignment, "align_cropped", align_cached)
        yield


@pytest.fixture(scope="session", autouse=True)
def without_fsync():
    """No test cuts the power, so none needs to wait for the disk."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session")
def converted_backbone(session_home):
    """Downloaded and converted once for all workers."""
    return dinov2.prepare_graph()


@pytest.fixture
def in_process_conversion(converted_backbone, monkeypatch):
    """Convert further backbones in this process. A child process would import torch again."""

    def run_job(request, *_):
        job, destination, *arguments = json.loads(request)
        module_name, function_name = job.split(":")
        module = importlib.import_module(f"trainer.encoders.{module_name}")
        getattr(module, function_name)(Path(destination), SILENT, *arguments)

    monkeypatch.setattr(child_process, "_run", run_job)


@pytest.fixture
def home(converted_backbone, tmp_path, monkeypatch):
    """An empty home, but for the backbone."""
    directory = tmp_path / "home"
    (directory / "backbones").mkdir(parents=True)
    os.link(converted_backbone, directory / "backbones" / converted_backbone.name)
    monkeypatch.setenv("EVENHAND_HOME", str(directory))
    return directory


@pytest.fixture
def reduced_search():
    with reduce_search():
        yield


@pytest.fixture
def quick_training(monkeypatch):
    """Fewer steps by default, for a repair, which takes no training settings."""
    knob = replace(SHARED_KNOBS["steps_per_epoch"], default=10)
    monkeypatch.setitem(SHARED_KNOBS, "steps_per_epoch", knob)


@pytest.fixture
def quick_diagnosis(monkeypatch):
    """No failure groups and no model-specific findings, each of which repeats the search."""
    monkeypatch.setattr("trainer.audits.diagnosis.list_partitions", lambda search: [])
    monkeypatch.setattr(
        "trainer.shortcuts.model_specific.list_model_specific_candidates", lambda *_: []
    )


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder") / "tiny.onnx")


@pytest.fixture(scope="session")
def texture_encoder(tmp_path_factory):
    return write_texture_encoder(tmp_path_factory.mktemp("encoder") / "texture.onnx")


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A small table that no test may change."""
    return write_shapes(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="session")
def shape_models(shapes, converted_backbone, tmp_path_factory):
    out = tmp_path_factory.mktemp("shape-models")
    return trainer.train(shapes, target="shape", biases=["background", "colour"], out=out, **QUICK)


@pytest.fixture(scope="session")
def demo_models(converted_backbone, shared):
    with FileLock(shared / "demo-models.lock"):
        return trainer.train("demo", out=shared / "demo-models")


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (directory / "celeba").is_dir():
        pytest.skip("The real faces and cars are not here; TEST_DATA names their directory.")
    return directory
