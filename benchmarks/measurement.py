"""Timing a command, and a row of the benchmark's table."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from trainer.encoders import dinov2
from trainer.utils import paths

ROOT = Path(__file__).parents[1]
HEADER = (
    "| Work | Baseline, or small | Evenhand, or large | Ratio | Target | Met | Remark |\n"
    + "|---" * 7
    + "|"
)


class Cost(NamedTuple):
    seconds: float
    gigabytes: float | None = None
    output: str = ""

    def __str__(self) -> str:
        seconds = f"{self.seconds:,.0f}" if self.seconds >= 100 else f"{self.seconds:.3g}"
        return f"{seconds} s" + (f", {self.gigabytes:.1f} GB" if self.gigabytes else "")

    def use_printed_seconds(self) -> Cost:
        """Return a copy whose `seconds` are those that the command printed."""
        return self._replace(seconds=float(self.output))


@dataclass(frozen=True)
class Row:
    work: str
    baseline: Cost
    actual: Cost
    faster: float | None = None
    """The target: at least this many times as fast as the baseline."""
    within: float | None = None
    """Or: at most this many times as slow."""
    remark: str = ""
    meets_conditions: bool = True
    """Whether the row's other conditions, such as memory or accuracy, are met."""

    def __str__(self) -> str:
        speed = self.baseline.seconds / self.actual.seconds
        if self.faster:
            ratio, target, met = f"{speed:,.2f}x as fast", f"{self.faster:g}x", speed >= self.faster
        else:
            ratio, target = (
                f"{1 / speed:.2f}x the time",
                f"within {self.within:g}x" if self.within else "",
            )
            met = 1 / speed <= (self.within or float("inf"))
        verdict = "yes" if target else ""
        if not (met and self.meets_conditions):
            verdict = "**no**"
        cells = (self.work, self.baseline, self.actual, ratio, target, verdict, self.remark)
        return f"| {' | '.join(map(str, cells))} |"


def make_scaling_row(work: str, small: Cost, large: Cost, remark: str = "") -> Row:
    """Return a row whose target is that `large` takes 11 times `small` at most, in under 3 GB."""
    return Row(
        work, small, large, within=11, remark=remark, meets_conditions=(large.gigabytes or 0) < 3
    )


def make_python_command(*arguments: object) -> list[str]:
    return [sys.executable, *map(str, arguments)]


def measure_evenhand(*arguments: object) -> Cost:
    return measure(make_python_command("-m", "trainer", *arguments))


def measure(command: list[str]) -> Cost:
    """Run `command`. Its memory is the peak resident size of its largest process."""
    peak = 0
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        start_time = time.perf_counter()
        process = psutil.Popen(command, stdout=out, stderr=log, cwd=ROOT)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, *(member.memory_info().rss for member in family))
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                process.wait(0.1 if time.perf_counter() - start_time < 20 else 0.5)
        seconds = time.perf_counter() - start_time
        out.seek(0)
        log.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command[:6]} failed:\n{log.read()[-2000:]}")
        return Cost(seconds, peak / 1e9, out.read())


def measure_call(work: Callable[[], object]) -> Cost:
    start_time = time.perf_counter()
    work()
    return Cost(time.perf_counter() - start_time)


def get_median(costs: list[Cost]) -> Cost:
    return sorted(costs, key=lambda cost: cost.seconds)[len(costs) // 2]


@contextmanager
def use_empty_home() -> Iterator[Path]:
    """Set EVENHAND_HOME to a temporary directory that holds only the backbones."""
    dinov2.prepare_graph()
    backbones, before = paths.get_backbones_directory(), dict(os.environ)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "backbones").symlink_to(backbones.resolve())
        os.environ["EVENHAND_HOME"] = directory
        try:
            yield Path(directory)
        finally:
            os.environ.clear()
            os.environ.update(before)
