"""A finished figure, ready for a page and for files."""

import base64
import io
import struct
from typing import NamedTuple

from matplotlib.figure import Figure

DPI = 200


class Drawn(NamedTuple):
    figure: Figure
    caption: str


class Picture(NamedTuple):
    """A figure on a page. `name` is that of its files, without a suffix."""

    name: str
    title: str
    caption: str
    png: bytes
    pdf: bytes

    @property
    def source(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"

    @property
    def width(self) -> int:
        """The width in pixels, from the PNG's header."""
        return int(struct.unpack(">I", self.png[16:20])[0])

    @property
    def files(self) -> dict[str, bytes]:
        return {f"{self.name}.png": self.png, f"{self.name}.pdf": self.pdf}


def picture(name: str, title: str, caption: str, figure: Figure) -> Picture:
    """Render a figure. Call this inside `style.styled`."""
    pdf = io.BytesIO()
    figure.savefig(pdf, format="pdf", dpi=DPI, metadata={"CreationDate": None})
    return Picture(name, title, caption, as_png(figure), pdf.getvalue())


def as_png(figure: Figure, dpi: int = DPI) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=dpi, pil_kwargs={"compress_level": 3})
    return png.getvalue()
