"""The dates that forecasts are for, which may lie beyond the table."""

import numpy as np
import pandas as pd

from longlag.data.tables.dates import CLOCK

RECENT = 60
"""The rows whose spacing is carried forward."""


def dates_ahead(times: np.ndarray | None, written: list[str], horizon: int) -> list[str]:
    """For each row of one series, the time of the row `horizon` later. Dates are in ISO 8601."""
    if times is None or times.dtype.kind == "i" or times[0] == times[-1]:
        beyond = [f"{ahead} after {written[-1]}" for ahead in range(1, horizon + 1)]
        return [*written, *beyond][horizon:]
    if times.dtype.kind == "f":
        numbers = times[-1] + np.median(np.diff(times[-RECENT:])) * np.arange(1, horizon + 1)
        return [*written, *(f"{number:.15g}" for number in numbers)][horizon:]
    dates = np.concatenate([times, _following(pd.DatetimeIndex(np.unique(times[-RECENT:])), horizon)])
    unit = next(unit for unit in ("D", "s", "us") if (dates == dates.astype(f"datetime64[{unit}]")).all())
    clock = CLOCK.search(written[-1])
    zone = "Z" * bool(clock and written[-1][clock.end() :].strip())  # times with a zone were read as UTC
    shown = dates[horizon:].astype(f"datetime64[{'s' if zone and unit == 'D' else unit}]")
    return [f"{date}{zone}" for date in np.datetime_as_string(shown)]


def _following(recent: pd.DatetimeIndex, count: int) -> np.ndarray:
    """The next dates by the calendar: whole months, working days, or the usual step."""
    step = pd.Series(recent).diff().dropna().quantile(0.5, interpolation="lower")
    months = round(step / pd.Timedelta(days=30.44))
    offset = step
    if months and recent.is_month_end.all():
        offset = pd.offsets.MonthEnd(months)
    elif months and recent.day.nunique() == 1:
        offset = pd.DateOffset(months=months)
    elif (
        step == pd.Timedelta(days=1) and (recent.day_of_week < 5).all() and recent[-1] - recent[0] >= 6 * step
    ):
        offset = pd.offsets.BusinessDay()
    return pd.date_range(recent[-1], periods=count + 1, freq=offset)[1:].to_numpy("datetime64[us]")
