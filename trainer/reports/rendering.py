"""The Jinja environment of the HTML templates. It escapes every value."""

from importlib import metadata
from typing import Any

import jinja2

from trainer.data.imaging.image_io import encode_data_url

_ENVIRONMENT = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
_ENVIRONMENT.globals |= {"encode_data_url": encode_data_url, "get_version": metadata.version}


def render_template(file_name: str, **context: Any) -> str:
    return _ENVIRONMENT.get_template(file_name).render(context)


def render_macro(name: str, *arguments: Any) -> str:
    """Return the HTML of the macro `name` in tables.html, which blocks.css styles."""
    return str(getattr(_ENVIRONMENT.get_template("tables.html").module, name)(*arguments))
