"""The entry point of the `evenhand` command. The library is imported as `trainer`.

This module is outside that package, so that a user's `trainer.py` cannot shadow it.
"""

import runpy
import sys
from pathlib import Path


def main() -> None:
    """Run the command line in `sys.argv`, and exit with its status."""
    bootstrap_path = Path(__file__).resolve().parent / "trainer" / "utils" / "bootstrap.py"
    sys.argv.insert(1, "trainer")
    runpy.run_path(str(bootstrap_path), run_name="__main__")


if __name__ == "__main__":
    main()
