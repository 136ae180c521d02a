"""The figures of `longlag probe`."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from longlag.report.draw.axes import fit_decades
from longlag.report.draw.style import GREY, PALETTE, grid, log_y

_COLOURS = PALETTE[1], PALETTE[0], *PALETTE[2:]
_MAP_COLUMNS = 1000


def lag_profile(bands: Mapping[tuple[str, str, str], Any]) -> Figure:
    figure, places = grid(2, 2, header=0.2 * -(-len(bands) // 8))
    titles = {"unit": "From a unit vector at the output", "loss": "From the task's loss"}
    for axes, (wanted, title) in zip(places, titles.items(), strict=True):
        draw_bands(axes, bands, wanted)
        axes.set(title=title)
    figure.legend(handles=list(places[0].lines), loc="upper center", ncols=4, fontsize=7)
    return figure


def draw_bands(axes: Axes, bands: Mapping[tuple[str, str, str], Any], source: str) -> None:
    """A line for each layer and part of the state, in its band from 10% to 90%."""
    chosen = {f"layer {key[1]}, {key[2]}": band for key, band in bands.items() if key[0] == source}
    for (label, band), (dashes, colour) in zip(chosen.items(), _styles(), strict=False):
        lags = np.arange(len(band.median))
        axes.plot(lags, band.median, dashes, color=colour, label=label)
        axes.fill_between(
            lags, band.q10, band.q90, color=colour, alpha=0.18, linewidth=0, rasterized=len(lags) > 2000
        )
    axes.set(xlabel="lag", ylabel="log10 norm")
    known = [values for band in chosen.values() if len(values := band.median[np.isfinite(band.median)])]
    if known:
        depths = [float(np.abs(values).max()) for values in known]
        edges = np.concatenate([edge for band in chosen.values() for edge in (band.q10, band.q90)])
        edges = np.concatenate([edges[np.isfinite(edges)], *known])
        fit_decades([axes], depths, edges.min(), edges.max())


def _styles() -> Iterator[tuple[str, str]]:
    return itertools.cycle(itertools.product(("-", "--", ":"), _COLOURS))


def eigenvalues(by_layer: Mapping[str, np.ndarray]) -> Figure:
    """Many eigenvalues coincide, so beside the complex plane a histogram shows how many lie where."""
    figure, places = grid(2 * len(by_layer), 2)
    circle = np.exp(1j * np.linspace(0, 2 * np.pi, 200))
    for (layer, values), plane, counts in zip(by_layer.items(), places[::2], places[1::2], strict=True):
        points = np.unique(values.round(3))
        plane.plot(circle.real, circle.imag, color=GREY, linewidth=0.5)
        plane.plot(points.real, points.imag, ".", color=_COLOURS[0], markersize=2, rasterized=True)
        plane.set(title=f"Layer {layer}", xlabel="real part", ylabel="imaginary part")
        plane.set_aspect("equal", adjustable="datalim")
        reach = 1.05 * np.abs(values.real).max(initial=1)
        if len(values):
            weights = np.full(len(values), 1 / len(values))
            counts.hist(values.real, bins=83, range=(-reach, reach), weights=weights, color=_COLOURS[0])
            counts.set_ylim(10 ** np.floor(np.log10(0.5 / len(values))), 1)
            log_y(counts)
        counts.set(title=f"Layer {layer}", xlabel="real part", ylabel="share of eigenvalues")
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
    styles = itertools.cycle(_COLOURS), itertools.cycle(("-", "--", ":"))
    for (name, values), colour, dashes in zip(curve.lines.items(), *styles, strict=False):
        axes.plot(curve.x, values, dashes, color=colour, label=name)
    axes.set(title=title, xlabel=curve.x_label, ylabel=curve.y_label)
    if len(curve.lines) > 1:
        _legend(axes)


def _legend(axes: Axes) -> None:
    columns = 1 + len(axes.get_legend_handles_labels()[0]) // 6
    # The frame keeps a legend's markers from passing for data.
    axes.legend(loc="best", fontsize=7, ncols=columns, frameon=True, edgecolor="#dddddd")
