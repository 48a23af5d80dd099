"""Errors that the user can fix. Their messages are shown without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic_core import ValidationError


class EvenhandError(Exception):
    """Bad input or a missing resource; the message names the cause."""


class ImageError(EvenhandError):
    """One image cannot be used. The other images of its batch are still processed."""


class NotLearnableError(EvenhandError):
    """The data has too few images, classes or bias values to train on."""


# Errors that the user's input or machine can cause. Any other exception is a bug in Evenhand.
EXPECTED_ERRORS = (EvenhandError, OSError, MemoryError)


def describe_error(error: BaseException) -> str:
    """Return a one-line message for `error`, to show instead of a traceback."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return "There is not enough memory."
    if isinstance(error, ValidationError):
        details = error.errors()[0]
        return f"{'.'.join(map(str, details['loc']))}: {details['msg']}."
    return str(error) or type(error).__name__


@contextmanager
def convert_validation_errors() -> Iterator[None]:
    """Re-raise a pydantic `ValidationError` from the block as an `EvenhandError`."""
    try:
        yield
    except ValidationError as error:
        raise EvenhandError(describe_error(error)) from error
