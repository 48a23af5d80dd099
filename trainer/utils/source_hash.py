"""Cache keys derived from the source code that makes an artifact."""

import hashlib
from functools import cache
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1]


@cache
def hash_source(*patterns: str) -> str:
    """Return a digest of the package's files that match the glob `patterns`.

    It is computed once per process, so it describes the code that is running even if a file is
    edited meanwhile.
    """
    digest = hashlib.sha256()
    for pattern in patterns:
        paths = sorted(PACKAGE_DIRECTORY.glob(pattern))
        assert paths, f"No source file matches {pattern!r}."
        for path in paths:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
