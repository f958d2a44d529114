"""The grid of equally spaced periods that a column of times lies on."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from sgdyn._base.checks import is_numeric, show
from sgdyn._base.types import Floats, Integers

# A grid with more empty periods than this, and than occupied ones, comes from a typing error.
MOST_EMPTY_PERIODS = 20
# So does a grid that only this share of the rows needs.
_MOST_STRAY_SHARE = 0.05

_EPOCH = np.datetime64("1970-01-01")
_NUMBERS = "number"
_WEEKDAYS = "weekday"
_UNIT_NAMES = {"Y": "year", "Q": "quarter", "M": "month", "W": "week", "D": "day", "s": "second"}
# Dates as text, with hyphens for any separator. A year of two digits has no sure century.
_DATE_FORMATS = (
    *("%Y-%m-%d", "%Y-%m", "%YM%m", "%m-%Y"),
    *("%d-%m-%Y", "%m-%d-%Y"),
    *("%d-%b-%Y", "%d%b%Y", "%b-%d-%Y", "%b-%Y", "%d-%B-%Y", "%B-%d-%Y", "%B-%Y"),
)


@dataclass(frozen=True)
class PeriodGrid:
    """Periods 0, 1, ... at `origin`, `origin + step`, ..., counted in `unit`.

    `unit` is "number", "weekday", or the frequency of a pandas period.
    """

    unit: str
    origin: float
    step: float

    @classmethod
    def infer(cls, times: pd.Series, firms: Integers) -> tuple[Self, Integers]:
        """Find the coarsest grid that holds all the times, and return it with each row's period."""
        codes, distinct = pd.factorize(times)
        parsed = _parse(pd.Index(distinct, name=times.name))
        unit = _unit(parsed, codes, firms)
        ordinals = _ordinals(parsed, unit)
        grid = cls(unit, ordinals.min().item(), _step(np.unique(ordinals)))
        periods = grid._locate(ordinals, distinct, times.name)
        _refuse_empty_grid(periods, distinct, times.name)
        gaps = _gaps_within_firms(periods[codes], firms)
        if isinstance(parsed, pd.DatetimeIndex):
            _refuse_uneven_dates(gaps, times.name)
        _refuse_stray_time(gaps, periods[codes], times)
        return grid, periods[codes]

    def periods(self, times: pd.Series) -> Integers:
        """Return the period of each of some new times, which may lie before or after the sample."""
        codes, distinct = pd.factorize(times)
        parsed = _parse(pd.Index(distinct, name=times.name), plain_numbers=self.unit == _NUMBERS)
        if self.unit.startswith("Y") and is_numeric(parsed.to_series()):
            parsed = _parse(parsed.astype(str) + "-12")
        if (self.unit == _NUMBERS) != is_numeric(parsed.to_series()):
            raise ValueError(
                f"Column {show(times.name)} holds times such as {show(distinct[0])}, but the model "
                f"was fitted on times such as {show(self.labels(np.array([0]))[0])}."
            )
        return self._locate(_ordinals(parsed, self.unit), distinct, times.name)[codes]

    def labels(self, periods: Integers) -> pd.Index:
        """Return the numbers or pandas periods that stand for some periods."""
        ordinals = self.origin + self.step * np.asarray(periods, dtype=np.int64)
        if self.unit == _NUMBERS:
            return pd.Index(ordinals.round(6))
        if self.unit == _WEEKDAYS:
            return pd.PeriodIndex(np.busday_offset(_EPOCH, ordinals.astype(np.int64)), freq="D")
        return pd.PeriodIndex.from_ordinals(ordinals, freq=self.unit)

    @property
    def spacing(self) -> str:
        """The length of one period, in words."""
        if self.unit == _NUMBERS:
            return f"{self.step:.4g}"
        name = _UNIT_NAMES.get(self.unit.partition("-")[0], self.unit)
        return f"{self.step} {name}{'s' if self.step != 1 else ''}"

    def _locate(self, ordinals: Floats, distinct: pd.Index, name: object) -> Integers:
        exact = (ordinals - self.origin) / self.step
        periods = exact.round()
        error = abs(exact - periods)
        if error.max() > (0.1 if isinstance(self.step, float) else 0):
            raise ValueError(
                f"Column {show(name)} holds {show(distinct[error.argmax()])}, which is off the "
                f"grid of periods that starts at {self.labels(np.array([0]))[0]} in steps of "
                f"{self.spacing}. Give equally spaced times."
            )
        return periods.astype(np.int64)


def _parse(times: pd.Index, plain_numbers: bool = False) -> pd.Index:
    """Read distinct times as numbers, dates or periods."""
    if isinstance(times, pd.CategoricalIndex):
        times = times.astype(times.categories.dtype)
    kind = infer_dtype(times)
    if kind == "period":
        return pd.PeriodIndex(times)
    if kind in ("datetime64", "datetime", "date"):
        return pd.DatetimeIndex(times.astype(object)).tz_localize(None)
    text = times.astype(str).str.strip().str.upper().str.replace(r"^FY\W*(?=\d{4})", "", regex=True)
    numbers = np.asarray(pd.to_numeric(text, errors="coerce"), dtype=np.float64)
    if (abs(numbers) < 2**53).all():
        return _parse_numbers(numbers, plain_numbers, times.name)

    fiscal = text.str.extract(r"^(\d{4})[-/](?:\d\d)?(\d\d)$").astype(float).to_numpy()
    if len(times) > 1 and ((fiscal[:, 0] + 1) % 100 == fiscal[:, 1]).all():
        return pd.Index(fiscal[:, 0].astype(np.int64))
    text = text.str.replace(r"^Q([1-4])\W*(\d{4})$", r"\2Q\1", regex=True)
    text = text.str.replace(r"^(\d{4})\W*Q([1-4])$", r"\1Q\2", regex=True)
    if text.str.fullmatch(r"\d{4}Q[1-4]").all():
        return pd.PeriodIndex(text, freq="Q")
    dates = _parse_dates(text, times.name)
    if dates.hasnans:
        unreadable = dates.isna() & ~np.isfinite(numbers) & ~text.str.fullmatch(r"\d{4}Q[1-4]")
        odd_one = unreadable if unreadable.any() else dates.isna()
        raise ValueError(
            f"Column {show(times.name)} holds {show(times[odd_one.argmax()])}, which cannot be "
            "read as a time like the others. Give numbers, quarters such as '2005Q1' or dates such "
            "as '2005-03-31', or convert the column with pandas.to_datetime(..., format=...)."
        )
    return dates


def _parse_dates(text: pd.Index, name: object) -> pd.DatetimeIndex:
    """Read dates in the one format that fits them all; failing that, in the one that fits most."""
    # The clock time counts, and its offset from UTC changes with the season.
    text = text.str.replace(r"(:\d\d)(?:Z|[-+]\d\d:\d\d)$", r"\1", regex=True)
    iso = text.where(text.str.match(r"\d{4}[-/]\d"))
    readings = [pd.to_datetime(iso, format="ISO8601", errors="coerce").tz_localize(None)]
    if not readings[0].hasnans:
        return readings[0]
    days = text.str.replace(r" 0?0:00(:00)?$", "", regex=True).str.replace(r"\W+", "-", regex=True)
    days = days.where(days.str.contains(r"\d{4}"))
    readings += [pd.to_datetime(days, format=form, errors="coerce") for form in _DATE_FORMATS]
    best = min(readings, key=lambda dates: dates.isna().sum())
    for other in readings:
        if not other.hasnans and (differs := other != best).any():
            row = differs.argmax()
            raise ValueError(
                f"Column {show(name)} holds {show(text[row])}, which may be {best[row]:%d %B} or "
                f"{other[row]:%d %B}. Convert it with pandas.to_datetime(..., format=...)."
            )
    return best


def _parse_numbers(numbers: Floats, plain: bool, name: object) -> pd.Index:
    """Read numbers, of which 20051, 2005.1, 200503 and 20050331 spell quarters and dates."""
    for factor in () if plain else (1, 10, 100):
        digits = (numbers * factor).round().astype(np.int64)
        if not np.allclose(digits, numbers * factor, rtol=0, atol=0.02):
            continue
        text = pd.Index(digits).astype(str)
        if text.str.fullmatch(r"(18|19|20)\d\d[1-4]").all():
            if (digits % 10).max() == 2 and np.ptp(digits) > 10:
                raise ValueError(
                    f"Column {show(name)} holds times such as {numbers.max():g}, which may be "
                    "halves or quarters of a year. Number the periods, or write them as '2005Q2'."
                )
            return pd.PeriodIndex(text.str[:4] + "Q" + text.str[4], freq="Q")
        if text.str.fullmatch(r"(18|19|20)\d\d(0[1-9]|1[0-2])").all():
            return pd.to_datetime(text, format="%Y%m")
        dates = pd.to_datetime(text.where(text.str.len() == 8), format="%Y%m%d", errors="coerce")
        if not dates.hasnans:
            return dates
    return pd.Index(numbers.astype(np.int64) if (numbers % 1 == 0).all() else numbers)


def _unit(times: pd.Index, codes: Integers, firms: Integers) -> str:
    if isinstance(times, pd.PeriodIndex):
        return times.freqstr
    if not isinstance(times, pd.DatetimeIndex):
        return _NUMBERS

    def gaps(unit: str) -> Integers:
        return _gaps_within_firms(_ordinals(times, unit)[codes], firms)

    seconds = gaps("s")
    # A repeated date is reported later, as a repeated row.
    shortest = seconds[seconds > 0].min(initial=2**62) / 86400
    months = gaps("M")[seconds > 0]
    if shortest >= 25 and months.all():
        # Judging firm by firm lets fiscal years end in different months.
        step = np.gcd.reduce(months, initial=0)
        return "Y" if step % 12 == 0 else "Q" if step % 3 == 0 else "M"
    if not gaps("D")[seconds > 0].all():
        return "s"
    return _WEEKDAYS if shortest < 2 and (times.day_of_week < 5).all() else "D"


def _ordinals(times: pd.Index, unit: str) -> np.ndarray:
    if unit == _NUMBERS:
        return times.to_numpy()
    if unit == _WEEKDAYS:
        return np.busday_count(_EPOCH, _ordinals(times, "D").astype("datetime64[D]"))
    periods = times.asfreq(unit) if isinstance(times, pd.PeriodIndex) else times.to_period(unit)
    return periods.asi8


def _step(ordinals: np.ndarray) -> float:
    """Return the spacing of sorted, distinct ordinals."""
    gaps = np.diff(ordinals)
    if not gaps.size:
        return 1
    if ordinals.dtype.kind == "i":
        return int(np.gcd.reduce(gaps))
    # Fractions such as twelfths are stored rounded, so the whole span measures the step best.
    return float(gaps.sum() / (gaps / gaps.min()).round().sum())


def _gaps_within_firms(ordinals: Integers, firms: Integers) -> Integers:
    order = np.lexsort((ordinals, firms))
    return np.diff(ordinals[order])[np.diff(firms[order]) == 0]


def _refuse_uneven_dates(gaps: Integers, name: object) -> None:
    if gaps.size and np.mean(gaps <= 1) < 0.25:
        raise ValueError(
            f"The dates in column {show(name)} are unevenly spaced, as when a firm changes its "
            "fiscal year. Give the period itself: the fiscal year, `.dt.year` or "
            "`.dt.to_period('Q')`."
        )


def _refuse_stray_time(gaps: Integers, periods: Integers, times: pd.Series) -> None:
    """Refuse a few times, such as 2005.5 among years, that would shorten everyone's period."""
    usual = int(np.median(gaps)) if gaps.size else 1
    if usual > 1:
        phases = pd.Series(periods % usual)
        stray = (phases != phases.mode()[0]).to_numpy()
        if 0 < stray.mean() <= _MOST_STRAY_SHARE:
            raise ValueError(
                f"Column {show(times.name)} holds {show(times.iloc[stray.argmax()])}, which lies "
                "between the evenly spaced times of nearly all other rows. Correct or drop it."
            )


def _refuse_empty_grid(periods: Integers, distinct: pd.Index, name: object) -> None:
    occupied, first = np.unique(periods, return_index=True)
    empty = occupied[-1] + 1 - len(occupied)
    if empty > max(MOST_EMPTY_PERIODS, len(occupied)):
        jump = np.diff(occupied).argmax()
        raise ValueError(
            f"Column {show(name)} jumps from {show(distinct[first[jump]])} to "
            f"{show(distinct[first[jump + 1]])}, and no firm is seen in {empty:,} of its "
            f"{occupied[-1] + 1:,} periods. Correct a mistyped time, or dates read with day and "
            "month swapped; or, if the times are uneven (52-week years, date serials), give the "
            "year or the period's number."
        )
