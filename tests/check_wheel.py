"""The wheel, used from outside the checkout. CI runs this file by name: it needs the network."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from browser import get_main_area, launch_chromium, open_page, start_dashboard
from helpers import SHAPE_FLAGS, load_portrait, run_evenhand
from playwright.sync_api import expect

ROOT = Path(__file__).parents[1]


def run_python(*arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def list_package_files(root):
    return {
        path.relative_to(root)
        for package in ("trainer", "streamlit_app", "exported_models")
        for path in (root / package).rglob("*")
        if path.is_file()
    }


def test_the_wheel_is_complete_and_predicts_trains_reports_and_runs_the_app(
    shapes, tiny_encoder, converted_backbone, tmp_path, monkeypatch
):
    ignore = shutil.ignore_patterns(
        ".venv", ".git", ".hypothesis", "__pycache__", "*_cache", "build", "*.egg-info"
    )
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignore)
    run_python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    run_python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", site, wheel)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(site))
    for package in ("trainer", "streamlit_app"):
        assert run_python("-c", f"import {package}; print({package}.__file__)").startswith(
            str(site)
        )
    assert {path.name for path in site.glob("*.dist-info/licenses/*")} == {"LICENSE", "NOTICE"}
    assert not list_package_files(source) - list_package_files(site)
    with monkeypatch.context() as patch:
        Path("user").mkdir()
        Path("user/trainer.py").write_text("raise SystemExit('The user module was imported.')")
        patch.setenv("PYTHONPATH", str(tmp_path / "user"), prepend=os.pathsep)
        assert "usage: evenhand" in run_python(site / "bin/evenhand", "--help")

    load_portrait().save("face.jpg")
    output = run_evenhand("predict", "smiling/echo-pd", "face.jpg", "--json", check=True).stdout
    assert json.loads(output)["name"] == "Smiling"
    flags = [*SHAPE_FLAGS, "--method=vanilla", f"--backbone={tiny_encoder}", "--set=epochs=1"]
    run_evenhand("train", shapes, *flags, "--out=models", check=True)
    run_evenhand("report", "models", check=True)
    assert "<h2>Models</h2>" in Path("report.html").read_text(encoding="utf-8")
    with start_dashboard() as (url, _), launch_chromium() as browser:
        card = get_main_area(open_page(browser, url)).locator(".st-key-answer-active-pd h3")
        expect(card).to_have_text("Smiling")
