"""Pydantic fields with the metadata from which command-line options and forms are generated."""

import typing
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field


class Option(NamedTuple):
    """A field that was declared with `define_option`."""

    name: str
    default: Any
    help: str
    flag: str
    """The command-line flag. By default it is derived from `name`."""
    metavar: str
    off: str
    """A negating flag that sets the option to false or to an empty list, or ""."""
    container: type | None
    """`tuple` or `dict` if the option can be repeated."""
    type: Any
    """The type of a single value."""
    choices: tuple[str, ...]


def define_option(
    default: Any, help: str, *, flag: str = "", metavar: str = "", off: str = "", **constraints: Any
) -> Any:
    """Return a pydantic field with `constraints` such as `ge`. See `Option` for the others."""
    metadata: dict[str, Any] = {"flag": flag, "metavar": metavar, "off": off}
    return Field(default, description=help, json_schema_extra=metadata, **constraints)


def list_options(record_type: type[BaseModel]) -> list[Option]:
    """Return the fields of `record_type` that were declared with `define_option`."""
    options = []
    for name, field in record_type.model_fields.items():
        metadata: Any = field.json_schema_extra
        if not metadata:
            continue
        value_type: Any = field.annotation
        if typing.get_origin(value_type) is typing.Union:
            value_type = typing.get_args(value_type)[0]
        origin, arguments = typing.get_origin(value_type), typing.get_args(value_type)
        container = origin if origin in (tuple, dict) else None
        choices = arguments if origin is Literal else ()
        if container:
            value_type = arguments[1 if container is dict else 0]
        elif choices:
            value_type = str
        flag = metadata["flag"] or "--" + name.replace("_", "-")
        help_fields = (field.description or "", flag, metadata["metavar"], metadata["off"])
        options.append(Option(name, field.default, *help_fields, container, value_type, choices))
    return options
