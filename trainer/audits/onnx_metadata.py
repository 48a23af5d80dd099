"""Reading the class names and the channel order that exporters store in an ONNX file.

Metadata such as `names`, `classes`, `labels` or `id2label` gives the classes, and `channel_order`
gives RGB or BGR. An option that contradicts it is an error. With no names, `--classes` is required
unless they are no and yes, or 0 to at most 9.
"""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from trainer.data.source import normalize_column_name
from trainer.data.tables.attributes import normalize_value
from trainer.utils.errors import EvenhandError
from trainer.utils.option_names import format_option
from trainer.utils.text import format_names

_CLASS_KEY = re.compile(
    r"names|classes|labels|categories|(class|label|category)(names|labels|map)"
    r"|(id|idx|index)(2|to)(label|class)|(label|class)(2|to)(id|idx|index)"
)
_CHANNEL_KEY = re.compile(
    r"(image\.bitmap|input|image)?(pixelformat|channels?order|colou?r(format|order|space|mode))"
)


def read_class_names(properties: Mapping[str, str]) -> tuple[str, ...]:
    """Return the classes that the metadata `properties` list, in the order of the outputs."""
    for key, text in properties.items():
        if _CLASS_KEY.fullmatch(normalize_column_name(key)):
            names = _parse_names(text)
            if len(set(names)) == len(names) > 1:
                return names
    return ()


def resolve_bgr(properties: Mapping[str, str], requested: bool | None) -> bool:
    """Return whether blue comes first. Raise if `requested` contradicts the `properties`."""
    for key, text in properties.items():
        order = text.strip().upper()[:3]
        if _CHANNEL_KEY.fullmatch(normalize_column_name(key)) and order in ("RGB", "BGR"):
            if requested not in (None, order == "BGR"):
                raise EvenhandError(
                    f"The model's metadata {key!r} gives the channel order {order}. Leave out the "
                    f"option that contradicts it ({format_option('bgr')})."
                )
            return order == "BGR"
    return bool(requested)


def require_same_order(requested: Sequence[str], stored: Sequence[str]) -> None:
    """Raise if the classes `requested` contradict the `stored` ones. They may rename them."""
    if not requested or not stored or list(requested) == list(stored):
        return
    indices = {normalize_value(name): index for index, name in enumerate(stored)}
    is_moved = any(indices.get(normalize_value(name), i) != i for i, name in enumerate(requested))
    if is_moved or len(requested) != len(stored):
        raise EvenhandError(
            f"The model's metadata lists its classes as {format_names(stored, 20)}. Leave out the "
            f"list that contradicts it ({format_option('classes')}), or give it in that order."
        )


def _parse_names(text: str) -> tuple[str, ...]:
    """Parse a list, or a mapping between indices and names, in JSON, Python or plain text."""
    value: object = re.split(r"\s*[,;\n]\s*", text.strip())
    for parse in (ast.literal_eval, json.loads):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text)
    if isinstance(value, dict):
        pairs = [(str(key), str(item)) for key, item in value.items()]
        indices = [str(index) for index in range(len(pairs))]
        for names in (dict(pairs), {index: name for name, index in pairs}):
            if names.keys() == set(indices):
                return tuple(names[index] for index in indices)
    return tuple(map(str, value)) if isinstance(value, list | tuple) else ()
