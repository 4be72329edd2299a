"""The Jinja environment of all templates in this package. It sanitises and escapes every value that is not `Markup`."""

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from interp.text import format_count, sanitize_text


def _sanitize_value(value: object) -> object:
    """Sanitise a template's output `value` if it is plain text. `Markup` has already been rendered."""
    return sanitize_text(value) if isinstance(value, str) and not isinstance(value, Markup) else value


ENVIRONMENT = Environment(
    loader=PackageLoader("interp.display"),
    autoescape=True,
    finalize=_sanitize_value,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
ENVIRONMENT.tests |= {"notna": pd.notna}
ENVIRONMENT.globals |= {"format_count": format_count}
