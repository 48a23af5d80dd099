"""CleanVision's checks of single images, without its duplicates: DIRECTORY. Prints the seconds."""

import sys
import time
from contextlib import redirect_stdout

from cleanvision import Imagelab

_CHECKS = (
    "dark",
    "light",
    "odd_aspect_ratio",
    "low_information",
    "blurry",
    "grayscale",
    "odd_size",
)

if __name__ == "__main__":
    start_time = time.perf_counter()
    with redirect_stdout(sys.stderr):
        Imagelab(sys.argv[1]).find_issues({name: {} for name in _CHECKS}, verbose=False)
    print(time.perf_counter() - start_time)
