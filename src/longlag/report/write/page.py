"""Pages that are one file and open without a network."""

from pathlib import Path
from typing import Any

import jinja2


def render_page(template: str, **values: Any) -> bytes:
    """Fill a template of this package, which extends `base.html`. Every value is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(values).encode("utf-8", "backslashreplace")
