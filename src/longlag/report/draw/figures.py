"""The report's figures, in the order of the page."""

from collections.abc import Sequence

from longlag.report.analyse.groups import Group
from longlag.report.draw import curves, heat_maps, lengths, points
from longlag.report.draw.picture import Picture, picture
from longlag.report.draw.style import cell_colours, styled

# Each function writes its own caption, as only it knows what it drew. It gives None if it has no data.
FIGURES = {
    "reach": ("Reach and gradient horizon", lengths.reach),
    "success_by_length": ("Success by length", lengths.success_by_length),
    "test_lengths": ("Score by test length", points.by_test_length),
    "metric_curves": ("Score by training step", curves.metric_curves),
    "learning_curves": ("Learning curves", curves.learning_curves),
    "learning_rates": ("Score by learning rate", points.by_learning_rate),
    "state_sizes": ("Score by state size", points.by_state_size),
    "lag_profiles": ("Lag profiles", curves.lag_profiles),
    "heat_maps": ("Heat maps", heat_maps.heat_maps),
}


@styled()
def draw_figures(groups: Sequence[Group]) -> list[Picture]:
    """Every figure that the runs have data for."""
    colours = cell_colours(group.cell for group in groups)
    return [
        picture(name, title, drawn.caption, drawn.figure)
        for name, (title, draw) in FIGURES.items()
        if (drawn := draw(groups, colours))
    ]
