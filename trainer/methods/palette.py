"""Each method's colour in every chart, from palettes that suit colour-blind readers."""

import itertools
from collections.abc import Sequence

from trainer.methods import registry

# Okabe and Ito's colours, then Tol's.
_COLOURS = (
    *("#D55E00", "#009E73", "#0072B2", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#999933"),
    *("#44AA99", "#AA4499", "#CC6677", "#117733", "#6699CC", "#997700"),
)


def get_colour(method: str) -> str:
    return get_colours([registry.get_title(method)])[0]


def get_colours(titles: Sequence[str]) -> list[str]:
    """Return a colour for each of `titles`: fixed for a method's title, and otherwise by index."""
    # The default methods come first, and no other method reuses their colours.
    reserved_count = len(registry.DEFAULT_METHODS)
    colours = itertools.chain(_COLOURS[:reserved_count], itertools.cycle(_COLOURS[reserved_count:]))
    method_titles = (about.title for about in registry.list_methods().values())
    fixed = dict(zip(method_titles, colours, strict=False))
    return [fixed.get(title, _COLOURS[index % len(_COLOURS)]) for index, title in enumerate(titles)]
