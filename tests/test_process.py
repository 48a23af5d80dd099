"""The library leaves its host process unchanged, and the command ignores a user's `trainer.py`."""

import io
import os
import struct
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from helpers import encode_image, wait_until
from PIL import Image

import trainer
from trainer.data.imaging.image_io import load_image
from trainer.models.config import TrainConfig
from trainer.runs import jobs, store
from trainer.shortcuts import file_statistics

ROOT = Path(trainer.__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
HOST_PROGRAM = """
import random, sys, warnings
import numpy, onnxruntime, pandas, pillow_heif, pydicom, scipy.stats
from PIL import Image

def get_state():
    return {
        "pixel limit": Image.MAX_IMAGE_PIXELS,
        "warning filters": list(warnings.filters),
        "HEIF plugin": "HEIF" in Image.OPEN,
        "random state": (random.getstate(), numpy.random.get_state()[1].tolist()),
    }

initial_state = get_state()
import trainer
assert trainer.prepare(sys.argv[1], framing="whole", size=42)[21, 21, 0] > 240
print([name for name, value in get_state().items() if value != initial_state[name]])
"""


@pytest.fixture
def shadowing_modules(tmp_path, monkeypatch):
    """A working directory on PYTHONPATH, with modules named as our packages are."""
    for name in ("trainer", "streamlit_app"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('The module of the user ran.')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT)]))


def make_image():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8))


def test_decoding_leaves_the_host_s_global_state_unchanged(tmp_path):
    path = tmp_path / "red.heic"
    pillow_heif.from_pillow(Image.new("RGB", (64, 64), "red")).save(path)
    output = subprocess.check_output([sys.executable, "-c", HOST_PROGRAM, path], text=True)
    assert output.strip() == "[]"


def test_an_image_between_pillow_s_limit_and_ours_is_decoded():
    """Pillow's default refuses more than 179 million pixels, and ours allows 250 million."""
    content = encode_image(Image.new("L", (14_000, 14_000), 200), "JPEG")
    assert load_image(content, 250).getcolors() == [(250 * 250, (200, 200, 200))]


@pytest.mark.parametrize(
    ("image_format", "host_limit"), [("JPEG", 2000), ("PNG", 4000), ("AVIF", 8000)]
)
def test_the_host_s_pixel_limit_changes_no_result(image_format, host_limit, monkeypatch):
    """For 5,400 pixels, these limits give an error, a warning and an AVIF decoder error."""
    content = encode_image(make_image(), image_format)
    expected = file_statistics.measure_file(content)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", host_limit)
    with warnings.catch_warnings(action="error"):
        assert file_statistics.measure_file(content) == expected
    assert host_limit == Image.MAX_IMAGE_PIXELS


def test_malformed_exif_is_tolerated_when_the_host_turns_warnings_into_errors():
    # The directory announces two entries, and ends after the first.
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHII", 8, 2, 0x0112, 3, 1, 1)
    content = encode_image(make_image(), exif=exif)
    with warnings.catch_warnings(action="error"):
        with pytest.raises(UserWarning, match="Corrupt EXIF"):
            Image.open(io.BytesIO(content)).getexif()
        image = load_image(content, 64)
    assert np.array_equal(image, make_image())


@pytest.mark.usefixtures("shadowing_modules")
def test_the_entry_point_ignores_a_user_s_trainer_module():
    module_name, function_name = PROJECT["scripts"]["evenhand"].split(":")
    program = f"from {module_name} import {function_name} as main; raise SystemExit(main())"
    output = subprocess.check_output([sys.executable, "-c", program, "list"], text=True)
    assert "cars/echo-pd" in output


@pytest.mark.usefixtures("shadowing_modules")
def test_a_job_ignores_a_user_s_trainer_module(home, tmp_path):
    run = jobs.submit(TrainConfig(data=str(tmp_path / "absent")))
    wait_until(lambda: run.read_state().status not in store.ACTIVE)
    assert "no file or directory" in run.read_state().error


def test_no_subprocess_imports_trainer_by_name():
    paths = [path for path in (ROOT / "trainer").rglob("*.py") if '"-m"' in path.read_text()]
    assert paths == []


def test_the_package_lists_its_api_and_version():
    assert {"train", "find_shortcuts", "DataIssue", "DataIssueWarning"} <= set(dir(trainer))
    assert not {"os", "importlib", "Any"} & set(dir(trainer))
    assert trainer.__version__ == PROJECT["version"]
    issue = trainer.DataIssue(kind="leak", message="", count=1)
    assert trainer.DataIssueWarning(issue).issue is issue
