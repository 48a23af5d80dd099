"""Evenhand beside what users would run instead: python -m benchmarks DATA_DIRECTORY [PART...]

It prints a Markdown table. All parts take about two hours on two cores; leave the machine idle.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import (
    check_scale,
    dashboard,
    first_findings,
    interfaces,
    large_run,
    latency,
    repair,
    scale,
    serving,
    training,
)
from benchmarks.measurement import HEADER, Row

PARTS: dict[str, Callable[..., Iterator[Row]]] = {
    "cold": training.measure_cold,
    "large": large_run.measure_large_run,
    "warm": training.measure_warm,
    "gpu": training.measure_gpu,
    "traits": first_findings.measure_traits,
    "provisional": first_findings.measure_provisional,
    "faces": serving.measure_faces,
    "photo": serving.measure_photo,
    "throughput": serving.measure_throughput,
    "start": dashboard.measure_start,
    "reruns": dashboard.measure_reruns,
    "pictures": scale.measure_images,
    "classes": scale.measure_classes,
    "check-scale": check_scale.measure_check_scale,
    "uploads": dashboard.measure_uploads,
    "sessions": dashboard.measure_sessions,
    "commands": latency.measure_commands,
    "checks": latency.measure_checks,
    "repair": repair.measure_repair,
    "interfaces": interfaces.measure_interfaces,
    "methods": latency.measure_methods,
    "studies": latency.measure_studies,
    "pages": latency.measure_pages,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument(
        "--share", dest="fraction", type=float, default=1, help="of the training images, for cold"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    print(HEADER)
    for name in arguments.parts or PARTS:
        options = {"fraction": arguments.fraction} if name == "cold" else {}
        for row in PARTS[name](arguments.data_directory.resolve(), **options):
            print(row, flush=True)


main()
