"""Self-contained HTML pages: no script, and nothing fetched."""

import os
from functools import cache
from typing import TYPE_CHECKING, Any

from tidnorm import __version__
from tidnorm._core.files import write_text
from tidnorm.report.plots import inline_svg
from tidnorm.report.text import number, percent, visible

if TYPE_CHECKING:
    from jinja2 import Environment


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined
    from markupsafe import Markup

    environment = Environment(
        loader=PackageLoader("tidnorm.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    environment.filters.update(number=number, percent=percent, svg=lambda plot: Markup(inline_svg(plot)))
    environment.globals["version"] = __version__
    return environment


def write_page(template: str, path: str | os.PathLike[str], /, **context: Any) -> None:
    """Fill a template of `report/templates` and write it atomically. Every value is escaped."""
    write_text(path, _environment().get_template(template).render(context))
