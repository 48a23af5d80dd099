"""Runs `evenhand` with a clock that is ahead by the number of days in the file TEST_CLOCK_FILE."""

import os
import runpy
import time
from pathlib import Path

if __name__ == "__main__":
    get_real_time, clock_file = time.time, Path(os.environ["TEST_CLOCK_FILE"])
    time.time = lambda: get_real_time() + 86_400 * float(clock_file.read_bytes())
    runpy.run_module("trainer", run_name="__main__")
