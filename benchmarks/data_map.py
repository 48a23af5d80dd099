"""The map of 100,000 synthetic embeddings in Chromium: python -m benchmarks.data_map

The server runs this file as its page: the dashboard's map, with a synthetic gallery behind it.
"""

import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import streamlit as st

from streamlit_app.views.data_map import show_map
from trainer.models import data_map

_IMAGE_COUNT, _WIDTH, _CLUSTER_COUNT = 100_000, 3840, 12
_RECORD_FRAMES = """() => { window.frameTimes = [];
  const record = time => { frameTimes.push(time); requestAnimationFrame(record); };
  requestAnimationFrame(record); }"""


class SyntheticGallery:
    is_readable = True

    def __init__(self) -> None:
        paths = [Path(f"{index}.png") for index in range(_IMAGE_COUNT)]
        self.splits = {"train": mock.MagicMock(paths=paths, __len__=lambda _: _IMAGE_COUNT)}

    def load_crops(self, split: str, rows: list[int]) -> list[np.ndarray]:
        return [
            np.random.default_rng(row).integers(0, 255, (224, 224, 3), np.uint8) for row in rows
        ]

    def get_record(self, split: str, row: int) -> dict[str, Any]:
        return {"path": f"{row}.png", "split": split}


@st.cache_resource
def build_synthetic_map() -> tuple[data_map.DataMap, dict[str, data_map.Coloring]]:
    rng, clusters = np.random.default_rng(0), np.arange(_IMAGE_COUNT) % _CLUSTER_COUNT
    latents = rng.normal(size=(_CLUSTER_COUNT, 16))[clusters] + rng.normal(
        0, 0.7, (_IMAGE_COUNT, 16)
    )
    basis = rng.normal(size=(16, _WIDTH)).astype(np.float32)
    coordinates = data_map.compute_coordinates(
        lambda rows: (latents[rows].astype(np.float32) @ basis).astype(np.float16), _IMAGE_COUNT
    )
    colorings = {
        "Class": data_map.Coloring(list("abcd"), clusters % 4),
        "Errors": data_map.Coloring(["Right", "Wrong"], 1 * (rng.random(_IMAGE_COUNT) < 0.02)),
    }
    gallery: Any = SyntheticGallery()
    return data_map.DataMap(gallery, coordinates), colorings


def show_synthetic_page() -> None:
    st.set_page_config(layout="wide")
    st.session_state.update(task="synthetic", selected_task=None, download_prefix="synthetic")
    image_map, colorings = build_synthetic_map()
    mock.patch.object(data_map, "build_map", return_value=image_map).start()
    mock.patch.object(data_map, "list_colorings", return_value=colorings).start()
    show_map(mock.Mock(), image_map.gallery)


def measure_page(url: str) -> None:
    from playwright.sync_api import sync_playwright

    from start import BROWSERS

    def print_duration(title: str, act: Callable[[], object], selector: str) -> None:
        start_time = time.perf_counter()
        act()
        page.locator(selector).first.wait_for(timeout=600_000)
        print(f"{title}: {time.perf_counter() - start_time:.2f} s")

    with sync_playwright() as playwright:
        executable = next(filter(None, map(shutil.which, BROWSERS)), None)
        browser = playwright.chromium.launch(executable_path=executable)
        page = browser.new_page(viewport={"width": 1280, "height": 1000})
        print_duration("Start and compute the map", lambda: page.goto(url), "text=Show the map")
        print_duration("Draw it", page.get_by_text("Show the map").click, ".mark-image image")
        page.get_by_role("combobox", name="Colour by").click()
        print_duration("Recolour", page.get_by_role("option", name="Errors").click, "text=Wrong (")
        page.wait_for_timeout(1000)
        box = page.locator(".mark-image image").bounding_box()
        assert box is not None
        page.mouse.move(box["x"] + 30, box["y"] + 30)
        page.mouse.down()
        page.evaluate(_RECORD_FRAMES)
        page.mouse.move(box["x"] + 350, box["y"] + 350, steps=100)
        intervals = np.diff(page.evaluate("frameTimes"))
        print(f"Frames in a drag: {np.median(intervals):.0f} ms, {max(intervals):.0f} at most")
        print_duration("Show a selection's images", page.mouse.up, "figcaption")
        print(page.get_by_text("Selected: ").inner_text())
        start_time = time.perf_counter()
        with page.expect_download() as download:
            page.get_by_text("Download the selection").click()
        row_count = len(download.value.path().read_bytes().splitlines()) - 1
        print(f"Download {row_count:,} rows: {time.perf_counter() - start_time:.2f} s")


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as unused_socket:
        port = unused_socket.getsockname()[1]
    flags = ["--server.address=127.0.0.1", f"--server.port={port}", "--server.headless=true"]
    flags += ["--browser.gatherUsageStats=false", "--server.fileWatcherType=none"]
    command = [sys.executable, "-m", "streamlit", "run", __file__, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout is not None
            next(line for line in server.stdout if b"URL" in line)
            measure_page(f"http://127.0.0.1:{port}")
        finally:
            server.kill()


if st.runtime.exists():
    show_synthetic_page()
elif __name__ == "__main__":
    main()
