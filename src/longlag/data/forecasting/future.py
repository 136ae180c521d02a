"""The dates that forecasts are for, which may lie beyond the table."""

import numpy as np
import pandas as pd

from longlag.data.tables.dates import CLOCK

RECENT = 60
"""The rows whose spacing is carried forward."""
DAY = pd.Timedelta(days=1)


def dates_ahead(times: np.ndarray | None, written: list[str], horizon: int) -> list[str]:
    """For each row of one series, the time of the row `horizon` later. Dates are in ISO 8601."""
    beyond = [f"{ahead} after {written[-1]}" for ahead in range(1, horizon + 1)]
    if times is None or times.dtype.kind == "i" or times[0] == times[-1]:
        return [*written, *beyond][horizon:]
    if times.dtype.kind == "f":
        numbers = times[-1] + np.median(np.diff(times[-RECENT:])) * np.arange(1, horizon + 1)
        return [*written, *(f"{number:.15g}" for number in numbers)][horizon:]
    following = _following(pd.DatetimeIndex(np.unique(times)), horizon)
    dates = np.concatenate([times, following.to_numpy("datetime64[us]")])
    unit = next(unit for unit in ("D", "s", "us") if (dates == dates.astype(f"datetime64[{unit}]")).all())
    clock = CLOCK.search(written[-1])
    zone = "Z" * bool(clock and written[-1][clock.end() :].strip())  # times with a zone were read as UTC
    shown = dates.astype(f"datetime64[{'s' if zone and unit == 'D' else unit}]")
    return [*(f"{date}{zone}" for date in np.datetime_as_string(shown)), *beyond[len(following) :]][horizon:]


def _following(dates: pd.DatetimeIndex, count: int) -> pd.DatetimeIndex:
    """The next dates by the calendar or the usual step, or none if the dates keep to neither."""
    recent = dates[-RECENT:]
    steps = pd.Series(recent).diff().dropna()
    step = steps.quantile(0.5, interpolation="lower")
    if step <= DAY and not DAY % step and dates[-1] - dates[0] >= 2 * DAY:
        return _in_opening_hours(dates, step, count)
    offsets: list[pd.offsets.BaseOffset] = []
    if months := round(step / (30.44 * DAY)):
        offsets = [pd.offsets.MonthEnd(months), pd.DateOffset(months=months)]
        offsets += [pd.offsets.BMonthEnd(months), pd.offsets.BMonthBegin(months)]
    if step > 12 * DAY:
        offsets += [pd.offsets.SemiMonthBegin(), pd.offsets.SemiMonthEnd()]
    days = recent.normalize()
    for offset in offsets:
        if days.isin(pd.date_range(days[0], days[-1], freq=offset)).all():
            return pd.date_range(dates[-1], periods=count + 1, freq=offset)[1:]
    if step > DAY and ((steps - step).abs() < DAY / 2).mean() < 0.75:
        return dates[:0]
    return pd.date_range(dates[-1], periods=count + 1, freq=step)[1:]


def _in_opening_hours(dates: pd.DatetimeIndex, step: pd.Timedelta, count: int) -> pd.DatetimeIndex:
    """The next dates that fall on the times of day of the last week, and the weekdays of the last four."""
    ago, per_day = dates[-1] - dates, DAY // step
    slots = np.unique(per_day - np.round(ago[ago < 7 * DAY] / step).astype(int) % per_day)
    days = np.arange(7 * (count // len(slots) + 2))
    ahead = dates[-1] + pd.TimedeltaIndex(np.add.outer(days * per_day, slots).ravel() * step.to_timedelta64())
    # In a short table, a weekday that is absent is more likely a holiday than closed every week.
    assumed = 7 if ago[0] < 6 * DAY else 5 if ago[0] < 28 * DAY else 0
    weekdays = {*dates[ago < 28 * DAY].day_of_week, *range(assumed)}
    return ahead[ahead.day_of_week.isin(weekdays)][:count]
