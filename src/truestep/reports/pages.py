"""Fills in a template that extends `page.html`. A page needs no network and runs no script."""

from typing import Any

import jinja2
from markupsafe import Markup

from truestep.reports.terminal import printable


def page(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("truestep.reports", ""),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(values).lstrip() + "\n"


def _visible(value: Any) -> Any:
    """A control or direction character in a name is spelled out, as in the terminal."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
