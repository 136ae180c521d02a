"""The heat map for wandb, drawn with Pillow: a matplotlib figure would cost as much as a short job."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

WIDTH, HEIGHT, LEFT, TOP = 480, 280, 70, 30
DECADES = 30
"""The colour scale spans at most this many powers of ten."""
COLOURS = np.array([(68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37)])  # viridis


def heat_map(profiles: Mapping[int, np.ndarray]) -> Image.Image:
    """A column for each probed step, from log10 norms by lag. Lag 0 is at the bottom."""
    steps, values = list(profiles), np.stack(list(profiles.values()), axis=1)
    finite = values[np.isfinite(values)]
    high = float(np.ceil(finite.max())) if finite.size else 0.0
    low = max(min(float(np.floor(finite.min(initial=high))), high - 1), high - DECADES)
    image = Image.new("RGB", (LEFT + WIDTH + 110, TOP + HEIGHT + 50), "white")
    image.paste(_coloured((values[::-1] - low) / (high - low), WIDTH), (LEFT, TOP))
    image.paste(_coloured(np.linspace(1, 0, HEIGHT)[:, None], 14), (LEFT + WIDTH + 14, TOP))
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(13)

    def label(x: float, y: float, text: object, anchor: str) -> None:
        draw.text((x, y), str(text), fill="black", font=font, anchor=anchor)

    for index in _ticks(len(steps), 8):
        label(LEFT + (index + 0.5) * WIDTH / len(steps), TOP + HEIGHT + 6, steps[index], "mt")
    for lag in _ticks(len(values), 5):
        label(LEFT - 6, TOP + HEIGHT * (1 - (lag + 0.5) / len(values)), lag, "rm")
    label(LEFT + WIDTH + 34, TOP, f"{high:g}", "lm")
    label(LEFT + WIDTH + 34, TOP + HEIGHT, f"{low:g}" + (" or less" if (values < low).any() else ""), "lm")
    label(LEFT + WIDTH / 2, TOP + HEIGHT + 28, "training step", "mt")
    label(6, TOP + HEIGHT * 0.375, "lag", "lm")
    label(
        LEFT + WIDTH / 2, TOP - 10, "log10 gradient norm from a unit vector, largest part of the state", "mb"
    )
    return image


def _coloured(shares: np.ndarray, width: int) -> Image.Image:
    stops = np.linspace(0, 1, len(COLOURS))
    pixels = np.stack([np.interp(shares, stops, channel) for channel in COLOURS.T], axis=-1)
    image = Image.fromarray(np.nan_to_num(pixels, nan=200).astype(np.uint8))
    return image.resize((width, HEIGHT), Image.Resampling.NEAREST)


def _ticks(count: int, most: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, most).round().astype(int)).tolist()
