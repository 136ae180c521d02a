"""How every figure looks, and how it is saved."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

GREY = "#666666"
# Okabe and Ito's colours, then Paul Tol's muted ones: both sets are made for colour-blind readers.
PALETTE = (
    *("#D55E00", "#0072B2", "#009E73", "#56B4E9", "#CC79A7", "#E69F00", "#000000", "#332288"),
    *("#999933", "#882255", "#44AA99", "#DDCC77", "#AA4499", "#117733", "#CC6677", "#88CCEE"),
)
DASHES: tuple[Any, ...] = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)))
MARKERS = "os^DvP<X>*h"
# These keep the first colours in every report, so that the figures of one paper agree.
_USUAL_CELLS = ("rnn", "lstm", "gru", "gru_torch")
_RC: dict[Any, Any] = {
    "font.family": "DejaVu Sans",
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.titley": 1.0,  # a fixed place spares a layout pass for each title
    "axes.titlepad": 4,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.unicode_minus": False,  # that one sign would embed the font a second time
    "axes.formatter.useoffset": False,
    "axes.formatter.use_mathtext": False,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "lines.linewidth": 1.4,
    "legend.frameon": False,
    "text.parse_math": False,  # users' names may hold "$"
    "text.usetex": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "savefig.bbox": None,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}


@contextmanager
def styled() -> Iterator[None]:
    """Draw and save inside this. It also serves as a decorator."""
    # Hydra's logging would print each step of embedding a font.
    logging.getLogger("fontTools").setLevel(logging.WARNING)
    with matplotlib.rc_context(_RC), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def cell_colours(cells: Iterable[str]) -> dict[str, str]:
    """One colour for each cell. Past sixteen cells they repeat, and dashes or markers tell those apart."""
    names = set(cells)
    usual = {name: PALETTE[index] for index, name in enumerate(_USUAL_CELLS) if name in names}
    free = PALETTE[len(_USUAL_CELLS) :] + PALETTE[: len(_USUAL_CELLS)]
    free = tuple(colour for colour in free if colour not in usual.values())
    return usual | {name: free[i % len(free)] for i, name in enumerate(sorted(names - usual.keys()))}


def axes_at(figure: Figure, left: float, top: float, width: float, height: float) -> Axes:
    """Axes placed in inches from the top left corner. Automatic layout would double the cost of a figure."""
    full_width, full_height = figure.get_size_inches()
    box = (left / full_width, 1 - (top + height) / full_height, width / full_width, height / full_height)
    axes = figure.add_axes(box)
    axes.xaxis.set_major_locator(MaxNLocator(max(2, int(width * 2.2)), steps=[1, 2, 5, 10], integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(max(2, int(height * 3)), steps=[1, 2, 5, 10]))
    axes.xaxis.set_label_coords(0.5, -0.24 / height)
    axes.yaxis.set_label_coords(-0.45 / width, 0.5)
    return axes


def grid(count: int, columns: int, header: float = 0.0, footer: float = 0.0) -> tuple[Figure, list[Axes]]:
    """A figure of `count` axes, a page wide up to three columns.

    `header` inches stay free above the first row, and `footer` inches below every row.
    """
    width = max(7.0 / columns, 2.3) if columns > 1 else 4.6
    height = 2.35 if columns < 3 else 2.1
    figure = Figure((width * columns, header + (height + footer) * -(-count // columns)))
    places = (divmod(index, columns) for index in range(count))
    return figure, [
        axes_at(
            figure, column * width + 0.65, header + row * (height + footer) + 0.36, width - 0.8, height - 0.8
        )
        for row, column in places
    ]


def log_y(axes: Axes, ticks: int = 6) -> None:
    """A logarithmic y axis with plain labels, which draw many times faster than matplotlib's own."""
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(numticks=ticks))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_locator(NullLocator())
