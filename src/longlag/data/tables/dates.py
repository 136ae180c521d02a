"""Dates and times as they are written in tables."""

import re
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

_NAMES = "january february march april may june july august september october november december".split()  # noqa: SIM905
MONTHS = {spelling: i for i, name in enumerate(_NAMES, 1) for spelling in (name, name[:3])}
CLOCK = re.compile(r"\d\d?:\d\d(?P<seconds>:\d\d(?P<part>\.\d+)?)?(?P<half> ?[ap]m)?", re.IGNORECASE)
MAX_SPELLINGS = 8
_WITH_NAMED_MONTH = [
    re.compile(r"(?P<day>\d\d?)?[-/. ]*(?P<month>[A-Za-z]+)[-/.,' ]*(?P<year>\d\d|\d{4})\D*"),
    re.compile(r"(?P<year>\d{4})[-/ ]*(?P<month>[A-Za-z]+)([-/ ]*(?P<day>\d\d?))?\D*"),
]


def is_date(cell: str) -> bool:
    return _spelling(_tidy(cell), day_first=False) is not None


def parse_dates(cells: Sequence[str], day_first: bool) -> np.ndarray:
    """Times, in UTC if they have a zone, and NaT where one cannot be read. A few spellings may mix."""
    which, different = pd.factorize(np.array(cells, object))
    tidy = pd.Series(list(map(_tidy, different)))
    times = np.full(len(tidy), np.datetime64("NaT", "us"))
    short_years = False
    for _ in range(MAX_SPELLINGS):
        left = np.flatnonzero(np.isnat(times))
        spelling = _spelling(tidy[left[0]], day_first) if len(left) else None
        if spelling is None:
            break
        times[left] = pd.to_datetime(tidy[left], format=spelling, errors="coerce", utc=True).dt.tz_localize(
            None
        )
        short_years |= "%y" in spelling
    return (_within_a_century(times) if short_years and not np.isnat(times).any() else times)[which]


def _tidy(cell: str) -> str:
    """A date without what pandas cannot read: ordinals, quarters and weeks."""
    cell = " ".join(cell.split())
    if cell.lower() == cell.upper():  # no letters
        return cell
    if quarter := re.fullmatch(r"(?=.*(\d{4}))(?:\d{4}\W?)?Q([1-4])(?:\W?\d{4})?", cell, re.IGNORECASE):
        return f"{quarter[1]}-{3 * int(quarter[2]) - 2:02}"
    if re.fullmatch(r"\d{4}-W\d\d", cell):
        return f"{cell}-1"
    return re.sub(r"(?<=\d)(st|nd|rd|th)\b|(?<=Sep)t\b", "", cell)


def _spelling(cell: str, day_first: bool) -> str | None:
    """The format of a date. Numeric days and months come in the order asked for, whether they fit or not."""
    if len(cell) > 60 or not re.search(r"\d", cell):
        return None
    date, time = cell, ""
    if clock := CLOCK.search(cell):
        date, zone = cell[: clock.start()], cell[clock.end() :]
        time = (
            ("%I:%M" if clock["half"] else "%H:%M")
            + ":%S" * bool(clock["seconds"])
            + ".%f" * bool(clock["part"])
        )
        time += clock["half"][:-2] + "%p" if clock["half"] else ""
        time += (
            " " * zone.startswith(" ") + ("%Z" if zone[-3:].isalpha() and zone != "Z" else "%z")
            if zone
            else ""
        )
    if not date:
        return time or None
    if re.fullmatch(r"\d{4}-W\d\d-\d", cell):
        return "%G-W%V-%u"
    if re.fullmatch(r"\d{4}-\d\d(-\d\d[T ]?)?", date) and not time.endswith(("%p", "%Z")):
        return "ISO8601"
    if found := re.fullmatch(r"\d{4}(\D{1,2})\d\d?(?:(\D{1,2})\d\d?)?(\D*)", date):
        return f"%Y{found[1]}%m{found[2] + '%d' if found[2] else ''}{found[3]}{time}"
    if found := re.fullmatch(r"\d\d?([-/. ]+)\d\d?([-/. ]+)(\d\d|\d{4})(\D*)", date):
        first, second = ("%d", "%m") if day_first else ("%m", "%d")
        return f"{first}{found[1]}{second}{found[2]}{'%y' if len(found[3]) == 2 else '%Y'}{found[4]}{time}"
    for pattern in _WITH_NAMED_MONTH:
        if (found := pattern.fullmatch(date)) and found["month"].lower() in MONTHS:
            codes = {
                "day": "%d",
                "month": "%b" if len(found["month"]) == 3 else "%B",
                "year": "%y" if len(found["year"]) == 2 else "%Y",
            }
            for part in sorted(filter(found.groupdict().get, codes), key=found.start, reverse=True):
                date = date[: found.start(part)] + codes[part] + date[found.end(part) :]
            return date + time
    if found := re.fullmatch(r"\d\d?([-/])\d{4}", cell):
        return f"%m{found[1]}%Y"
    with warnings.catch_warnings(action="ignore"):
        guess = guess_datetime_format(cell)
    return guess if guess and "%Y" in guess else None


def _within_a_century(times: np.ndarray) -> np.ndarray:
    """Two-digit years read as 1969 to 2068 would tear 1960 to 1975, so they begin after their widest gap."""
    years = times.astype("datetime64[Y]").astype(int)
    used = np.unique(years % 100)
    start = used[np.diff(used, prepend=used[-1] - 100).argmax()]
    # From 1901 to 2099, every fourth year is a leap year, so no day is lost or moved.
    meant = (start + 69) % 100 - 69 + (years - start) % 100
    return times - times.astype("datetime64[Y]") + meant.astype("datetime64[Y]")
