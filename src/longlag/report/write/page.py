"""Pages that are one file and open without a network."""

import base64
import struct
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from longlag.files import replacing


class Picture(NamedTuple):
    """A figure on a page."""

    title: str
    caption: str
    png: bytes

    @property
    def source(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"

    @property
    def width(self) -> int:
        """The width in pixels, from the PNG's header."""
        return int(struct.unpack(">I", self.png[16:20])[0])


def write_page(path: Path, template: str, **values: Any) -> None:
    """Fill a template of this package, which extends `base.html`. Every value is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    text = environment.get_template(template).render(values)
    with replacing(path) as partial:
        partial.write_text(text, "utf-8", "backslashreplace")
