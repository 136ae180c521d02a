"""The report's figures, with their captions."""

from collections.abc import Callable, Mapping, Sequence, Sized
from functools import partial

from matplotlib.figure import Figure

from longlag.report.analyse.findings import length_series
from longlag.report.analyse.groups import Group
from longlag.report.draw import curves
from longlag.report.draw.heat_maps import heat_maps
from longlag.report.draw.panels import Panel, choose_panels
from longlag.report.draw.picture import Picture, picture
from longlag.report.draw.style import styled

_CAPTIONS = {
    "success_by_length": "The share of runs that solved the task, out of all that were tried.",
    "learning_curves": (
        "Lines are medians, and bands the range over seeds. A dot marks the end of a run, and a cross its "
        "divergence. A finished run's last loss is held until the group's longest run ends. The norm of the "
        "weights' gradient is taken before clipping."
    ),
    "lag_profiles": (
        "A unit vector is sent back from the last scored step. This is the norm of its gradient over the "
        "whole state, relative to lag 0: a flat line carries a learning signal all the way back, and each "
        "unit down is ten times less. Lines are medians, and bands the range over seeds. Beyond a triangle "
        "the gradient is exactly zero."
    ),
    "heat_maps": (
        "The same gradient at every probe of each group's middle seed, above that run's validation loss. "
        "Yellow arrives whole, purple has vanished, red has grown, and grey was not measured."
    ),
}
NAMES = tuple(_CAPTIONS)
_PARTIAL = " {} of {} groups are drawn: each cell's best by validation that have data. --where picks others."


@styled()
def draw_figures(groups: Sequence[Group], colours: Mapping[str, str]) -> list[Picture]:
    """Draw every figure that the runs have data for."""
    trained = choose_panels([g for g in groups if any(run.curves is not None for run in g.runs)], colours)
    probed = choose_panels([group for group in groups if group.profiles], colours)
    series = length_series(groups)
    figures: dict[str, tuple[Callable[[list[Panel]], Figure], list[Panel], Sized]] = {
        "success_by_length": (
            partial(curves.success_by_length, series),
            choose_panels([*series], colours),
            series,
        ),
        "learning_curves": (curves.learning_curves, trained, groups),
        "lag_profiles": (curves.lag_profiles, probed, groups),
        "heat_maps": (heat_maps, probed, groups),
    }
    pictures = []
    for name, (draw, panels, candidates) in figures.items():
        if not panels:
            continue
        caption = _CAPTIONS[name]
        if (drawn := sum(len(panel.lines) for panel in panels)) < len(candidates):
            caption += _PARTIAL.format(drawn, len(candidates))
        pictures.append(picture(name, name.replace("_", " ").capitalize(), caption, draw(panels)))
    return pictures
