"""Parsing the text that defines a zero-shot bias attribute."""

from trainer.metrics.groups import Attribute
from trainer.utils import limits
from trainer.utils.errors import EvenhandError

EXAMPLE = "scene: in a city / in the countryside"
MODEL_LABELLED = "(model-labelled)"
_MAX_LENGTH = 1000


def parse_description(text: str) -> Attribute:
    """Parse `text`, formatted like `EXAMPLE`, into an attribute that is marked `MODEL_LABELLED`."""
    limits.check_limit(len(text), _MAX_LENGTH, "characters in a description")
    name, _, body = text.partition(":")
    # If any slash has spaces around it, the other slashes belong to their phrases, as in "b/w".
    separator = " / " if " / " in body else "/"
    phrases = tuple(" ".join(phrase.split()) for phrase in body.split(separator))
    if not name.strip() or len(phrases) < 2 or not all(phrases):
        raise EvenhandError(
            f"{text!r} is not a name, a colon, and phrases with slashes between, as in {EXAMPLE!r}."
        )
    if len({phrase.lower() for phrase in phrases}) < len(phrases):
        raise EvenhandError(f"{text!r} has one phrase twice.")
    limits.check_limit(len(phrases), limits.MAX_BIAS_VALUES, "phrases in a description")
    return Attribute(name=f"{name.strip()} {MODEL_LABELLED}", values=phrases, names=phrases)
