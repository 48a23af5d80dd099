"""The dashboard in Chromium: starting, reruns, many uploads, and many sessions beside a job."""

import shutil
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
from playwright.sync_api import Browser, Page, sync_playwright

from benchmarks.measurement import (
    ROOT,
    Cost,
    Row,
    get_median,
    make_python_command,
    make_scaling_row,
    use_empty_home,
)
from start import BROWSERS
from trainer.models.config import TrainConfig
from trainer.runs import jobs

_PAGES = ("Fairness", "Shortcuts", "Export", "Audit", "Results", "Runs", "Try")
_READY_TEXT = "Running on the"
_TIMEOUT_MS = 600_000
# From the last input event to the first frame after Streamlit's run has ended.
_WATCH = """() => { window.rerun = new Promise(done => {
  const app = document.querySelector('[data-testid=stApp]');
  let began, ran = false;
  for (const kind of ['keyup', 'click', 'change'])
    addEventListener(kind, () => began = performance.now(), {capture: true, once: true});
  const watcher = new MutationObserver(records => {
    const state = app.dataset.testScriptState;
    ran ||= state !== 'notRunning' || records.length > 1;
    if (ran && state === 'notRunning') {
      watcher.disconnect();
      requestAnimationFrame(() => setTimeout(() => done((performance.now() - began) / 1000)));
    }
  });
  setTimeout(() => done(null), 10000);
  watcher.observe(app, {attributes: true, attributeFilter: ['data-test-script-state']});
}) }"""


@contextmanager
def launch_chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        path = next(filter(None, map(shutil.which, BROWSERS)), None)
        yield playwright.chromium.launch(executable_path=path)


@contextmanager
def start_server(is_empty: bool = False) -> Iterator[tuple[str, psutil.Popen]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = make_python_command("-m", "trainer", "app", "--no-browser", "--port", port)
    if is_empty:
        flags = ("--server.address=127.0.0.1", "--server.headless=true", f"--server.port={port}")
        script = ROOT / "benchmarks" / "baselines" / "empty_app.py"
        command = make_python_command(
            "-m", "streamlit", "run", script, *flags, "--browser.gatherUsageStats=false"
        )
    server = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=ROOT)
    try:
        while server.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.02)
        yield f"http://127.0.0.1:{port}", server
    finally:
        server.kill()


def open_page(browser: Browser, url: str, expected_text: str) -> Page:
    page = browser.new_context(viewport={"width": 1400, "height": 1100}).new_page()
    page.set_default_timeout(_TIMEOUT_MS)
    page.goto(url)
    page.wait_for_function(
        "text => document.body.textContent.includes(text)", arg=expected_text, polling=50
    )
    return page


def measure_rerun(page: Page, action: Callable[[], object]) -> float | None:
    """Time the rerun that `action` starts on `page`. None if it was too short to observe."""
    page.wait_for_timeout(500)
    page.evaluate(_WATCH)
    action()
    return page.evaluate("window.rerun")


def measure_slider(page: Page, moves: int = 7) -> float:
    move = partial(page.get_by_test_id("stMain").get_by_role("slider").first.press, "ArrowRight")
    return statistics.median(filter(None, (measure_rerun(page, move) for _ in range(moves))))


def measure_start(data: Path) -> Iterator[Row]:
    def measure_first_result(is_empty: bool) -> Cost:
        start_time = time.perf_counter()
        with start_server(is_empty) as (url, server):
            page = open_page(browser, url, "Ready" if is_empty else "Worst group in testing")
            cost = Cost(time.perf_counter() - start_time, _get_memory_gigabytes(server))
            page.close()
        return cost

    with use_empty_home(), launch_chromium() as browser:
        baseline, actual = (
            get_median([measure_first_result(e) for _ in range(3)]) for e in (True, False)
        )
    yield Row("Start to the first drawn result", baseline, actual, within=2.5)


def measure_reruns(data: Path) -> Iterator[Row]:
    with use_empty_home(), launch_chromium() as browser:
        with start_server(is_empty=True) as (url, _):
            page = open_page(browser, f"{url}/?chart=1", "Ready")
            baseline = Cost(measure_slider(page))
            page.close()
        with start_server() as (url, _):
            page = open_page(browser, url, _READY_TEXT)
            yield Row("Moving a slider", baseline, Cost(measure_slider(page)), within=2)
            links = {name: page.get_by_role("link", name=name).first for name in _PAGES}
            rounds = [
                {n: measure_rerun(page, link.click) for n, link in links.items()} for _ in range(3)
            ]
    for name in _PAGES:
        actual = Cost(statistics.median(filter(None, (visit[name] for visit in rounds))))
        yield Row(f"Changing page to {name}", baseline, actual, within=2)


def measure_first_visits(task: str) -> dict[str, float]:
    with launch_chromium() as browser, start_server() as (url, _):
        start_time = time.perf_counter()
        page = open_page(browser, f"{url}/?task={task}", _READY_TEXT)
        seconds = {"Try": time.perf_counter() - start_time}
        for name in _PAGES[:-1]:
            if elapsed := measure_rerun(page, page.get_by_role("link", name=name).first.click):
                seconds[name] = elapsed
    return seconds


def measure_uploads(data: Path) -> Iterator[Row]:
    faces, costs = sorted((data / "celeba" / "img_align_celeba").iterdir()), []
    with use_empty_home(), launch_chromium() as browser:
        for count in (100, 1000):
            with start_server() as (url, server):
                page = open_page(browser, url, _READY_TEXT)
                start_time = time.perf_counter()
                page.locator("input[type=file]").first.set_input_files(faces[:count])
                page.get_by_text(f"{count:,} images. Select a row").wait_for()
                costs.append(Cost(time.perf_counter() - start_time, _get_memory_gigabytes(server)))
                page.close()
    yield make_scaling_row("100 uploads, then 1,000", costs[0], costs[1])


def measure_sessions(data: Path) -> Iterator[Row]:
    costs = []
    with use_empty_home(), launch_chromium() as browser, start_server() as (url, server):
        run = jobs.submit(TrainConfig(data=str(data / "cars")))
        try:
            for count in (1, 10):
                start_time = time.perf_counter()
                pages = [open_page(browser, url, _READY_TEXT) for _ in range(count)]
                for page in pages:
                    page.get_by_role("slider").first.press("End")
                for page in pages:
                    page.get_by_text("points from neutral").wait_for()
                costs.append(Cost(time.perf_counter() - start_time, _get_memory_gigabytes(server)))
                for page in pages:
                    page.close()
            if run.read_state().status != "running":
                raise RuntimeError("The job ended before the sessions did.")
        finally:
            jobs.cancel(run)
    yield make_scaling_row(
        "One session beside a job, then ten", costs[0], costs[1], "each opens, and moves a slider"
    )


def _get_memory_gigabytes(server: psutil.Popen) -> float:
    return server.memory_info().rss / 1e9
