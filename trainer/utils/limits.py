"""Size limits on inputs, which docs/reference.md lists with their docstrings."""

from trainer.utils.errors import EvenhandError, ImageError

MEGABYTE = 1_000_000

MAX_IMAGE_PIXELS = 250_000_000
"""Pixels of an image."""
MAX_IMAGE_BYTES = 500 * MEGABYTE
"""Bytes of an image file."""
MAX_TABLE_BYTES = 200 * MEGABYTE
"""Bytes of a table, unpacked and without its images."""
MAX_ROWS = 1_000_000
"""Rows of a table, or files in a directory or archive."""
MAX_CLASSES = 1_000
"""Classes."""
MAX_BIAS_VALUES = 50
"""Values of a bias."""
MAX_GROUPS = 5_000
"""Groups."""
MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 16, 1024
MAX_ARCHIVE_BYTES = 100_000 * MEGABYTE
"""Unpacked bytes of an archive or of a Parquet file's images, if the disk has that much free."""
MAX_COMPRESSION_RATIO = 100
"""The ratio of those unpacked bytes to the packed ones."""
MAX_RATIO_EXEMPT_BYTES = 500 * MEGABYTE
"""Unpacked bytes up to which that ratio is not checked, since flat drawings compress very well."""


def check_limit(
    count: int, limit: int, unit: str, error_type: type[EvenhandError] = EvenhandError
) -> None:
    """Raise `error_type` if `count` exceeds `limit`. `unit` is a plural noun, such as "rows"."""
    if count > limit:
        raise error_type(f"Too many {unit}: {count:,}, and the limit is {limit:,}.")


def check_pixel_count(pixel_count: int) -> None:
    check_limit(pixel_count, MAX_IMAGE_PIXELS, "pixels", ImageError)
