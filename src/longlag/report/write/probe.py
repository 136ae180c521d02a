"""The files that `longlag probe` writes: a page, its figures, and the numbers behind them."""

import io
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.parquet
from matplotlib.figure import Figure

from longlag.report.draw import probe as draw
from longlag.report.draw.picture import picture
from longlag.report.draw.style import styled
from longlag.report.write.folder import write_files
from longlag.report.write.page import render_page


class GateSummary(NamedTuple):
    """One sequence's values, `[time, units]`; the shares closed and open, `[2, units]`; and `[units]`."""

    sample: np.ndarray
    saturation: np.ndarray
    time_constants: np.ndarray | None


class Findings(NamedTuple):
    """`bands` are a `LagProfile`'s, and `curves` a `Diagnosis`'s. The last two describe one sequence."""

    title: str
    scalars: Mapping[str, float]
    bands: Mapping[tuple[str, str, str], Any]
    curves: Mapping[str, Any]
    gates: Mapping[str, GateSummary]
    eigenvalues: Mapping[str, np.ndarray]
    thresholds: tuple[float, float]
    sample_gradient: np.ndarray | None
    sample_relevant: np.ndarray | None


@styled()
def write_probe(findings: Findings, out: Path) -> Path:
    """Write probe.html, each figure as PNG and PDF, scalars.json and curves.parquet. Gives the page."""
    pictures = [picture(*figure) for figure in _figures(findings)]
    scalars = {key: value if math.isfinite(value) else None for key, value in findings.scalars.items()}
    curves = io.BytesIO()
    pyarrow.parquet.write_table(_table(findings), curves)
    files = {name: content for drawn in pictures for name, content in drawn.files.items()}
    files["scalars.json"] = json.dumps(scalars, indent=2).encode()
    files["curves.parquet"] = curves.getvalue()
    files["probe.html"] = render_page(
        "probe.html", title=findings.title, pictures=pictures, scalars=findings.scalars
    )
    write_files(out, files)
    return out / "probe.html"


def _figures(findings: Findings) -> Iterator[tuple[str, str, str, Figure]]:
    def curves(prefix: str = "", suffix: str = "") -> dict[str, Any]:
        return {
            k: curve for k, curve in findings.curves.items() if k.startswith(prefix) and k.endswith(suffix)
        }

    yield (
        "lag_profile",
        "How far back the gradient reaches",
        "The median over sequences, with the band from 10% to 90%. A falling line is a vanishing gradient.",
        draw.lag_profile(findings.bands),
    )
    if findings.gates:
        yield (
            "gates",
            "Gates over time",
            "Each unit of each gate in the first sequence, with units ordered by their mean. Triangles "
            "mark the steps that matter, if the task names them.",
            draw.gate_maps(
                {name: gate.sample for name, gate in findings.gates.items()}, findings.sample_relevant
            ),
        )
        yield (
            "saturation",
            "Saturation and time constants",
            "One point for each unit. At the top it is always open, at the right always closed, and on the "
            "diagonal it switches between the two. A time constant is the number of steps over which a "
            "retaining gate loses a factor of e.",
            draw.saturation(findings.gates, *findings.thresholds),
        )
    if retention := curves(suffix="/retention"):
        yield (
            "retention",
            "Does the retaining gate carry the gradient?",
            "Where the gradient through the gate alone follows the measured one, the additive path carries "
            "it. A gap is what the routes through the recurrent weights add or cancel.",
            draw.panels({f"gate {key.split('/')[1]}": curve for key, curve in retention.items()}),
        )
    if spectrum := findings.curves.get("lyapunov/spectrum"):
        yield (
            "lyapunov",
            "Lyapunov exponents and the step's Jacobian",
            "Each exponent near zero is a direction that remembers; a positive one explodes. A gradient "
            "cannot grow at a step whose largest singular value is under 1.",
            draw.lyapunov(spectrum, findings.curves["lyapunov/jacobian_norm"]),
        )
    if findings.eigenvalues:
        yield (
            "eigenvalues",
            "Eigenvalues of the step's Jacobian",
            "Over a few sequences and steps. A direction with an eigenvalue near 1 keeps its value, and one "
            "near -1 flips it, which tracking parity takes. Inside the circle it fades.",
            draw.eigenvalues(findings.eigenvalues),
        )
    if rank := findings.curves.get("rank/effective"):
        yield (
            "rank",
            "Effective rank of the matrix state",
            "How many directions of the matrix are in use, as a mean over heads. It can be the length of "
            "the matrix's shorter side at most.",
            draw.panels({"Effective rank": rank}),
        )
    if findings.sample_gradient is not None:
        yield (
            "inputs",
            "Which inputs the loss depends on",
            "The norm of the loss's gradient at each input. It shows which inputs could change the answer, "
            "and that includes those which the model rightly ignores, such as a step that could be marked.",
            draw.inputs(
                findings.curves["inputs/gradient"], findings.sample_gradient, findings.sample_relevant
            ),
        )
    if weights := curves("weights/"):
        titles = "What each lag adds to the weight gradient", "What truncating would lose"
        yield (
            "weights",
            "The weight gradient by timestep",
            "Both are relative to the norm of the whole gradient: an error of -2 is 1%.",
            draw.panels(dict(zip(titles, weights.values(), strict=True))),
        )


def _table(findings: Findings) -> pyarrow.Table:
    lines = [
        (f"gradient_flow/{source}", f"{layer}.{state}", np.arange(len(band.median)), band.median)
        for (source, layer, state), band in findings.bands.items()
    ]
    lines += [
        (key, name, curve.x, y) for key, curve in findings.curves.items() for name, y in curve.lines.items()
    ]
    keys, names, xs, ys = zip(*lines, strict=True)
    counts = list(map(len, xs))
    labels = {"curve": np.repeat(keys, counts), "line": np.repeat(names, counts)}
    return pyarrow.table({**labels, "x": np.concatenate(xs), "y": np.concatenate(ys)})
