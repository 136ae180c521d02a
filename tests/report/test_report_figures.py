"""What the figures hold, read back from their artists."""

import itertools

import numpy as np
import pytest
from report.fake_runs import write_flow, write_run

from longlag.report.analyse.findings import length_series
from longlag.report.analyse.groups import group_runs
from longlag.report.draw import curves
from longlag.report.draw.heat_maps import heat_maps
from longlag.report.draw.lag_map import heat_map
from longlag.report.draw.panels import MOST_GROUPS, choose_panels
from longlag.report.draw.picture import as_png
from longlag.report.draw.style import PALETTE, cell_colours, styled
from longlag.report.read.runs import read_runs

pytestmark = pytest.mark.filterwarnings("error")


def grouped(folder):
    groups = group_runs(read_runs([folder]))
    return groups, cell_colours(group.cell for group in groups)


def test_a_cell_keeps_its_colour_and_shares_it_with_none():
    assert cell_colours(["lstm", "mine"])["lstm"] == cell_colours(["gru", "rnn", "lstm"])["lstm"]
    names = ["lstm", *map(str, range(len(PALETTE) - 1))]
    assert len(set(cell_colours(names).values())) == len(names)


def test_runs_that_stop_early_stay_in_the_median(tmp_path):
    for seed, (steps, val) in enumerate([(25, 0.001), (50, 0.002), (100, 0.17)]):
        write_run(tmp_path / str(seed), seed=seed, steps=steps, val=val)
    figure = curves.learning_curves(choose_panels(*grouped(tmp_path)))
    median = max(figure.axes[0].lines, key=lambda line: len(line.get_xdata()))
    assert median.get_xydata()[-1].tolist() == pytest.approx([100, 0.002])


def test_profiles_show_the_median_and_range_before_and_after(tmp_path):
    for seed, slope in enumerate([(-150, 0.1), (-2, 0.2), (-1, 0.9)]):
        write_run(tmp_path / str(seed), seed=seed, slope=slope, length=11, steps=50 + 25 * seed)
    write_run(tmp_path / "untrained", seed=3, slope=(-2, -2), length=11, steps=0, status="running")
    before, after = curves.lag_profiles(choose_panels(*grouped(tmp_path))).axes
    np.testing.assert_allclose(before.lines[0].get_ydata(), -2 * np.arange(11))
    np.testing.assert_allclose(after.lines[0].get_ydata(), 0.2 * np.arange(11))
    assert before.collections[0].get_paths()[0].get_extents().intervaly == pytest.approx([-1500, 0])
    assert before.get_ylim() == after.get_ylim() and before.get_ylim()[0] < -1500 < 9 < before.get_ylim()[1]


def test_a_heat_map_tells_zero_from_missing_from_growing(tmp_path):
    run = write_run(tmp_path / "0", slope=None)
    write_flow(run, [0, 50, 100], {("0", "h"): [[0, 0, -np.inf], [0, 0, np.nan], [0, 0, 300]]})
    pixels = heat_maps(choose_panels(*grouped(tmp_path))).axes[0].images[0].get_array()[..., :3]
    zero, missing, growing = pixels[-1, [0, pixels.shape[1] // 2, -1]].tolist()
    assert (pixels[0] == [253, 231, 36]).all() and zero == [68, 1, 84]  # the ends of viridis
    assert len(set(missing)) == 1 and growing[0] > 3 * max(growing[1:])


def test_one_runs_heat_map_has_steps_across_and_lag_upwards():
    image = heat_map({0: np.array([3.0, -np.inf]), 100: np.array([-2.0, -2.0])}).convert("RGB")
    corners = [image.getpixel((x, y)) for x in (100, 500) for y in (280, 30)]
    assert corners == [(253, 231, 36), (68, 1, 84), (253, 231, 36), (253, 231, 36)]


def test_a_single_validation_shows_under_its_heat_map(tmp_path):
    (write_run(tmp_path / "0") / "metrics.csv").write_text("step,val/loss\n100,0.1\n")
    loss = heat_maps(choose_panels(*grouped(tmp_path))).axes[1].lines[0]
    assert loss.get_xydata().tolist() == [[100, 0.1]] and loss.get_marker() == "o"


@pytest.mark.parametrize("value", [np.nan, -np.inf, np.inf, 0.0])
@styled()
def test_runs_with_nothing_finite_to_show_are_still_drawn(tmp_path, value):
    run = write_run(tmp_path / "0", slope=None, status="diverged")
    write_flow(run, [0], {("0", "h"): [[value]]})
    (run / "metrics.csv").write_text(f"step,val/loss,train/grad_norm\n0,{value},1e300\n")
    panels = choose_panels(*grouped(tmp_path))
    for draw in (curves.learning_curves, curves.lag_profiles, heat_maps):
        assert as_png(draw(panels)).startswith(b"\x89PNG")


def test_success_is_plotted_against_length_out_of_all_runs(tmp_path):
    for index, (length, seed) in enumerate(itertools.product((40, 5, 10), range(4))):
        solved = seed < 20 // length
        status = "diverged" if not solved and seed == 3 else "finished"
        write_run(
            tmp_path / str(index), "rnn", seed, length=length, solved_at=5 if solved else None, status=status
        )
    groups, colours = grouped(tmp_path)
    series = length_series(groups)
    (line,) = curves.success_by_length(series, choose_panels([*series], colours)).axes[0].lines
    assert line.get_xydata().tolist() == [[5, 100], [10, 50], [40, 0]]


@pytest.mark.parametrize(("cells", "settings"), [(3, 10), (1, 30), (15, 2), (2, 15), (2, 25)])
def test_every_line_of_a_panel_can_be_told_apart(tmp_path, cells, settings):
    for cell, lr in itertools.product(range(cells), range(settings)):
        write_run(tmp_path / f"{cell}-{lr}", f"c{cell}", lr=lr, val=abs(lr - 7), slope=None)
    panels = choose_panels(*grouped(tmp_path))
    for panel in panels:
        assert len({(line.colour, line.dashes) for line in panel.lines}) == len(panel.lines) <= 8
    drawn = {line.group.name for panel in panels for line in panel.lines}
    assert (
        len(drawn) == cells * settings if cells * settings <= MOST_GROUPS else drawn >= {"c0 lr=7", "c1 lr=7"}
    )
