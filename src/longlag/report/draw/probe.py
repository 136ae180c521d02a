"""The figures of `longlag probe`."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from longlag.report.draw.style import GREY, PALETTE, grid, log_y

_COLOURS = PALETTE[1], PALETTE[0], *PALETTE[2:]
_MAP_COLUMNS = 1000


def lag_profile(bands: Mapping[tuple[str, str, str], Any]) -> Figure:
    figure, places = grid(2, 2, header=0.2 * -(-len(bands) // 12))
    titles = {"unit": "From a unit vector at the output", "loss": "From the task's loss"}
    for axes, (wanted, title) in zip(places, titles.items(), strict=True):
        chosen = {
            f"layer {layer}, {state}": band
            for (source, layer, state), band in bands.items()
            if source == wanted
        }
        for (label, band), colour in zip(chosen.items(), itertools.cycle(_COLOURS)):
            lags = np.arange(len(band.median))
            axes.plot(lags, band.median, color=colour, label=label)
            axes.fill_between(
                lags, band.q10, band.q90, color=colour, alpha=0.18, linewidth=0, rasterized=len(lags) > 2000
            )
        axes.set(title=title, xlabel="lag", ylabel="log10 norm")
    figure.legend(handles=list(places[0].lines), loc="upper center", ncols=6, fontsize=7)
    return figure


def gate_maps(samples: Mapping[str, np.ndarray], relevant: np.ndarray | None) -> Figure:
    figure, places = grid(len(samples), min(len(samples), 3))
    for axes, (name, values) in zip(places, samples.items(), strict=True):
        time, units = values.shape
        # Means over runs of steps, as drawing would otherwise drop some at random.
        edges = np.unique(np.linspace(0, time, _MAP_COLUMNS + 1).astype(int))
        shown = np.add.reduceat(values, edges[:-1]) / np.diff(edges)[:, None]
        finite = values[np.isfinite(values)]
        image = axes.imshow(
            shown[:, np.argsort(values.mean(0))].T,
            vmin=finite.min(initial=0),
            vmax=finite.max(initial=1),
            extent=(-0.5, time - 0.5, -0.5, units - 0.5),
            origin="lower",
            aspect="auto",
            interpolation="nearest",
        )
        if relevant is not None:
            steps = np.flatnonzero(relevant)
            style: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            axes.plot(steps, np.ones(len(steps)), "v", color=PALETTE[0], markersize=4, **style)
        axes.set(title=f"gate {name}", xlabel="step", ylabel="unit")
        figure.colorbar(image, ax=axes, fraction=0.07, pad=0.03, ticks=image.get_clim(), format="%.2g")
    return figure


def saturation(gates: Mapping[str, Any], closed: float, opened: float) -> Figure:
    count = 1 + any(gate.time_constants is not None for gate in gates.values())
    figure, places = grid(count, count)
    places[0].plot([0, 1], [1, 0], color=GREY, linewidth=0.5)
    for (name, gate), colour in zip(gates.items(), itertools.cycle(_COLOURS)):
        style: dict[str, Any] = {"color": colour, "markersize": 3.5, "label": name}
        places[0].plot(*gate.saturation, "o", alpha=0.6, markeredgewidth=0, **style)
        if gate.time_constants is not None:
            constants = np.sort(gate.time_constants)[::-1]
            if endless := int(np.isposinf(constants).sum()):
                style["label"] += f" ({endless} infinite)"
            places[1].plot(np.arange(1, len(constants) + 1), constants, ".-", linewidth=0.8, **style)
    places[0].set(title="Saturation", xlabel=f"share of steps below {closed}", ylabel=f"share above {opened}")
    places[0].set(xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    if count > 1:
        places[1].set(title="Time constants", xlabel="unit, by rank", ylabel="steps")
        drawn = np.concatenate([line.get_ydata() for line in places[1].lines])
        drawn = drawn[np.isfinite(drawn) & (drawn > 0)]
        places[1].set_ylim(
            10 ** np.floor(np.log10(drawn.min(initial=1))), 10 ** np.ceil(np.log10(drawn.max(initial=10)))
        )
        log_y(places[1])
    for axes in places:
        _legend(axes)
    return figure


def lyapunov(spectrum: Any, jacobian_norm: Any) -> Figure:
    figure = panels({"The largest exponents": spectrum, "Largest singular value of one step": jacobian_norm})
    figure.axes[0].lines[0].set_marker("o")
    for axes, neutral in zip(figure.axes, (0, 1), strict=True):
        axes.axhline(neutral, color=GREY, linewidth=0.5)
    return figure


def inputs(median: Any, sample: np.ndarray, relevant: np.ndarray | None) -> Figure:
    figure, (left, right) = grid(2, 2)
    left.plot(sample, color=_COLOURS[0], linewidth=1)
    left.set(title="The first sequence", xlabel="step", ylabel="log10 norm of dL/dx")
    if relevant is not None:
        steps = np.flatnonzero(relevant[: len(sample)])
        left.plot(steps, sample[steps], "o", color=PALETTE[0], markersize=4, label="steps that matter")
        _legend(left)
    _lines(right, "The median over sequences", median)
    return figure


def panels(curves: Mapping[str, Any]) -> Figure:
    """One panel for each curve, by title."""
    figure, places = grid(len(curves), min(len(curves), 2))
    for axes, (title, curve) in zip(places, curves.items(), strict=True):
        _lines(axes, title, curve)
    return figure


def _lines(axes: Axes, title: str, curve: Any) -> None:
    for (name, values), colour, dashes in zip(curve.lines.items(), _COLOURS, ("-", "--", ":"), strict=False):
        axes.plot(curve.x, values, dashes, color=colour, label=name)
    axes.set(title=title, xlabel=curve.x_label, ylabel=curve.y_label)
    if len(curve.lines) > 1:
        _legend(axes)


def _legend(axes: Axes) -> None:
    columns = 1 + len(axes.get_legend_handles_labels()[0]) // 6
    # The frame keeps a legend's markers from passing for data.
    axes.legend(loc="best", fontsize=7, ncols=columns, frameon=True, edgecolor="#dddddd")
