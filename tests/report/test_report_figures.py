"""What the figures hold, read back from their artists."""

import itertools

import numpy as np
import pytest
from report.fake_runs import write_flow, write_run

from longlag.report.analyse.grouping import group_runs
from longlag.report.draw import curves, lengths, points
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
    figure = curves.learning_curves(*grouped(tmp_path)).figure
    median = max(figure.axes[0].lines, key=lambda line: len(line.get_xdata()))
    assert median.get_xydata()[-1].tolist() == pytest.approx([100, 0.002])


def test_profiles_show_the_median_and_range_before_and_after(tmp_path):
    for seed, slope in enumerate([(-150, 0.1), (-2, 0.2), (-1, 0.9)]):
        write_run(tmp_path / str(seed), seed=seed, slope=slope, length=11, steps=50 + 25 * seed)
    write_run(tmp_path / "untrained", seed=3, slope=(-2, -2), length=11, steps=0, status="running")
    before, after = curves.lag_profiles(*grouped(tmp_path)).figure.axes
    np.testing.assert_allclose(before.lines[0].get_ydata(), -2 * np.arange(11))
    np.testing.assert_allclose(after.lines[0].get_ydata(), 0.2 * np.arange(11))
    assert before.collections[0].get_paths()[0].get_extents().intervaly == pytest.approx([-1500, 0])
    assert before.get_ylim() == after.get_ylim() and before.get_ylim()[0] < -1500 < 9 < before.get_ylim()[1]


def test_a_heat_map_tells_zero_from_missing_from_growing(tmp_path):
    run = write_run(tmp_path / "0", slope=None)
    write_flow(run, [0, 50, 100], {("0", "h"): [[0, 0, -np.inf], [0, 0, np.nan], [0, 0, 300]]})
    pixels = heat_maps(*grouped(tmp_path)).figure.axes[0].images[0].get_array()[..., :3]
    zero, missing, growing = pixels[-1, [0, pixels.shape[1] // 2, -1]].tolist()
    assert (pixels[0] == [253, 231, 36]).all() and zero == [68, 1, 84]  # the ends of viridis
    assert len(set(missing)) == 1 and growing[0] > 3 * max(growing[1:])


def test_one_runs_heat_map_has_steps_across_and_lag_upwards():
    image = heat_map({0: np.array([3.0, -np.inf]), 100: np.array([-2.0, -2.0])}).convert("RGB")
    corners = [image.getpixel((x, y)) for x in (100, 500) for y in (280, 30)]
    assert corners == [(253, 231, 36), (68, 1, 84), (253, 231, 36), (253, 231, 36)]


def test_a_single_validation_shows_under_its_heat_map(tmp_path):
    (write_run(tmp_path / "0") / "metrics.csv").write_text("step,val/loss\n100,0.1\n")
    loss = heat_maps(*grouped(tmp_path)).figure.axes[1].lines[0]
    assert loss.get_xydata().tolist() == [[100, 0.1]] and loss.get_marker() == "o"


@pytest.mark.parametrize("value", [np.nan, -np.inf, np.inf, 0.0])
@styled()
def test_runs_with_nothing_finite_to_show_are_still_drawn(tmp_path, value):
    run = write_run(tmp_path / "0", slope=None, status="diverged")
    write_flow(run, [0], {("0", "h"): [[value]]})
    (run / "metrics.csv").write_text(f"step,val/loss,train/grad_norm\n0,{value},1e300\n")
    for draw in (curves.learning_curves, curves.lag_profiles, heat_maps):
        assert as_png(draw(*grouped(tmp_path)).figure).startswith(b"\x89PNG")


def test_success_by_length_shows_no_failure_where_there_is_no_result(tmp_path):
    for index, (length, seed) in enumerate(itertools.product((40, 5, 10, 80), range(4))):
        solved = seed < 20 // length
        status = "failed" if length == 80 else "diverged" if not solved and seed == 3 else "finished"
        write_run(
            tmp_path / str(index), "rnn", seed, length=length, solved_at=5 if solved else None, status=status
        )
    (axes,) = lengths.success_by_length(*grouped(tmp_path)).figure.axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["5", "10", "40", "80"]
    assert [text.get_text() for text in axes.texts] == ["4/4", "2/4", "0/4", "?"]


def write_scored(path, cell, seed, accuracy, longer=None, size=None, **options):
    metrics = {f"{split}/accuracy": accuracy for split in ("val", "test")} | {"val/loss": 1 - accuracy}
    metrics |= {f"test/length_{length}/accuracy": value for length, value in (longer or {}).items()}
    result = {"metrics": metrics, "headline": "accuracy", "state_size": size, "solved": None}
    result |= {
        "baseline_metrics": {"accuracy": 0.1},
        "shortcut": {"name": "a cue", "scores": {"accuracy": 0.3}},
    }
    write_run(path, cell, seed, slope=None, result=result, **options)


def lines_of(drawn):
    return {line.get_label(): line.get_xydata() for line in drawn.figure.axes[0].lines}


def test_scores_by_test_length_and_by_rate(tmp_path):
    for seed, (lr, accuracy) in itertools.product(range(3), {0.01: 0.9, 0.1: 0.5}.items()):
        write_scored(tmp_path / f"{seed}-{lr}", "gru", seed, accuracy, {80: seed / 4, 10: 1.0}, lr=lr)
    lines = lines_of(drawn := points.by_test_length(*grouped(tmp_path)))
    np.testing.assert_allclose(lines["gru lr=0.01"], [[10, 1], [20, 0.9], [80, 0.25]])
    assert "gru lr=0.1" not in lines and (lines["no memory"][0, 1], lines["a cue"][0, 1]) == (0.1, 0.3)
    assert drawn.figure.axes[0].texts[0].get_position()[0] == 20
    np.testing.assert_allclose(
        lines_of(points.by_learning_rate(*grouped(tmp_path)))["gru"], [[0.01, 0.9], [0.1, 0.5]]
    )


def test_scores_by_state_size_join_the_widths_of_a_cell_and_never_coincide(tmp_path):
    for cell, width in itertools.product(("a", "b"), (8, 32)):
        write_scored(
            tmp_path / f"{cell}{width}",
            cell,
            0,
            width / 40,
            size=width**2,
            config={"model.hidden_size": width},
        )
    lines = lines_of(points.by_state_size(*grouped(tmp_path)))
    for cell in "ab":
        np.testing.assert_allclose(lines[cell], [[64, 0.2], [1024, 0.8]], rtol=0.03)
    assert (lines["a"][:, 0] < lines["b"][:, 0]).all()


def test_a_curve_forty_decades_down_leaves_room_for_the_rest(tmp_path):
    for cell, slope, val in (("a", -0.05, 0.1), ("b", -0.1, 0.01), ("c", -2.2, 0.1)):
        write_run(tmp_path / cell, cell, slope=(slope, slope), val=val)
    (tmp_path / "c" / "metrics.csv").write_text("step,val/loss\n0,0.2\n100,1e-42\n")
    for draw, near in ((curves.lag_profiles, (-0.95, -1.9)), (curves.learning_curves, (0.1, 0.01))):
        axes = draw(*grouped(tmp_path)).figure.axes[0]
        high, low = (axes.transData.transform((1, y))[1] for y in near)
        assert high - low > 0.1 * axes.bbox.height


def test_curves_that_coincide_have_markers_at_other_places(tmp_path):
    for cell in "abc":
        write_run(tmp_path / cell, cell)
    lines = curves.learning_curves(*grouped(tmp_path)).figure.axes[0].lines
    assert len({x for line in lines if line.get_marker() == "s" for x in line.get_xdata()}) == 9


def test_a_caption_speaks_only_of_what_is_drawn(tmp_path):
    for lr in (0.01, 0.1):
        write_run(tmp_path / str(lr), lr=lr)
    write_run(tmp_path / "unprobed", lr=1, slope=None)
    for draw in (curves.lag_profiles, heat_maps):
        caption = draw(*grouped(tmp_path)).caption
        assert caption.endswith("1 group has no such data.")
        assert not any(word in caption for word in ("best", "triangle", "Red", "Grey"))


@pytest.mark.parametrize(("cells", "settings"), [(3, 10), (1, 30), (25, 1), (15, 2), (2, 15), (2, 25)])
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
