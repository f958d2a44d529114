"""Loading reads plain data, all that a result can hold, and runs nothing."""

import datetime as dt
import enum
import io
import pickle
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from dateutil import tz
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

import sgdyn
from sgdyn._base import saving
from sgdyn._base.unpickling import read_plain
from sgdyn.sarmanov.results import SarmanovResults

BANKS, MARKETS = sgdyn.datasets.simulated_banks(), sgdyn.datasets.tariffs()


class Call:
    """Pickles as a call of any function."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def through_a_file(value, protocol=5):
    return read_plain(io.BytesIO(pickle.dumps(value, protocol)))


def counts(markets=MARKETS):
    return sgdyn.SarmanovCount.from_formula("entrant ~ year92", markets, family="poisson").fit()


@pytest.mark.parametrize("load", [sgdyn.load, SarmanovResults.load])
def test_a_call_in_a_file_is_named_and_not_made(load, tmp_path):
    touch = Call(Path.touch, (tmp_path / "ran",))
    function, (version, kind, state) = counts().__reduce__()
    for content in (touch, Call(function, (version, kind, state | {"more": touch}))):
        (tmp_path / "fit.pkl").write_bytes(pickle.dumps(content))
        with pytest.raises(ValueError, match=r"whole result of sgdyn\. It names 'pathlib"):
            load(tmp_path / "fit.pkl")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        Call(getattr, (dt.date, "today")),
        Call(np.ndarray, ((1,), np.dtype(object), bytes(8))),
        Call(np.ones(1).__reduce_ex__(5)[0], (bytes(8), np.dtype(object), (1,), "C")),
        Call(np.float64(1).__reduce__()[0], (np.dtype(object), bytes(8))),
        np.zeros(1, [("field", object)]),
    ],
)
def test_bytes_are_never_read_as_objects(content):
    with pytest.raises((pickle.UnpicklingError, KeyError, ValueError)):
        through_a_file(content)


def test_a_types_layout_is_not_taken_from_the_file():
    forged = Call(np.dtype, ("O8", False, True), (3, "|", None, None, None, -1, -1, 0))
    assert through_a_file(forged).hasobject


def test_a_damaged_file_gives_an_error_that_names_it():
    contents = pickle.dumps(counts(), 5)
    incomplete = [
        pickle.dumps(Call(saving.rebuild, parts))
        for parts in [(2, "counts", {}), (2, "other", {}), ("2", 1, 1), ()]
    ]
    for damaged in [*(contents[:size] for size in range(0, len(contents), 997)), *incomplete]:
        with pytest.raises(ValueError, match="does not hold a whole result"):
            sgdyn.load(io.BytesIO(damaged))


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize(
    "dtype", ["?", "i1", ">i4", "u8", "f4", "c16", "U3", "S2", "M8[s]", "m8[2D]", "O"]
)
def test_arrays_come_back_as_they_were(dtype, protocol):
    cube = np.arange(24).reshape(2, 3, 4).astype(dtype)
    cube.flags.writeable = False
    for array in (
        cube,
        cube.T,
        cube.transpose(1, 0, 2),
        cube[:, ::2],
        cube[:0],
        cube[0, 0, 1, ...],
    ):
        again, same, item = through_a_file([array, array, cube[1, 1, 1]], protocol)
        assert_array_equal(again, array)
        assert again.dtype.newbyteorder("=") == array.dtype.newbyteorder("=")
        assert again.flags.writeable
        assert again is same
        assert item == cube[1, 1, 1]


ZONES = [
    dt.UTC,
    ZoneInfo("America/Chicago"),
    dt.timezone(dt.timedelta(hours=1), "W. Europe Standard Time"),
    dt.timezone(dt.timedelta(hours=2), "CET"),
    tz.gettz("Europe/Paris"),
    tz.tzutc(),
    tz.tzoffset("IST", 19800),
]


def test_labels_come_back_as_they_were():
    labels = [
        Decimal("1.5"),
        Fraction(1, 3),
        uuid.uuid4(),
        dt.date(2020, 1, 2),
        dt.time(3),
        np.str_(""),
    ]
    labels += [
        dt.timedelta(1),
        pd.Timedelta(1, "ns"),
        pd.Timestamp("2020", tz="Asia/Tokyo"),
        (1, "a"),
        Path("a/b"),
    ]
    labels += [dt.datetime(2020, 7, 1, tzinfo=zone) for zone in ZONES]
    assert through_a_file(dict.fromkeys(labels, pd.NA)) == dict.fromkeys(labels, pd.NA)


@pytest.mark.parametrize("zone", [*ZONES, tz.tzlocal()], ids=str)
def test_dates_keep_their_instants_and_their_clock_times(zone):
    dates = pd.date_range("2020", periods=12, freq="MS").insert(1, pd.NaT).tz_localize(zone)
    again = saving.decode(through_a_file(saving.encode(dates)))
    assert again.tz_localize(None).equals(dates.tz_localize(None))
    assert again.tz_convert(None).equals(dates.tz_convert(None))


def test_a_panel_in_a_windows_time_zone_is_saved():
    days = pd.to_datetime((BANKS.year + 2000).astype(str)).dt.tz_localize(ZONES[2])
    model = sgdyn.StrategicGroupHMM.from_formula(
        "current_ratio", BANKS, 2, entity="bank", time=days
    )
    (result := model.fit(starts=2)).save(stream := io.BytesIO())
    assert_frame_equal(sgdyn.load(io.BytesIO(stream.getvalue())).forecast(1), result.forecast(1))


Era = enum.Enum("Era", ["EARLY", "LATE"])


def test_a_result_that_would_not_load_is_not_saved():
    result = counts(MARKETS.set_index(MARKETS.year92.map({0: Era.EARLY, 1: Era.LATE})))
    with pytest.raises(ValueError, match=r"holds a .*Era, and sgdyn\.load reads only plain data"):
        result.save(stream := io.BytesIO())
    assert not stream.getvalue()


def test_only_new_data_make_a_stored_formula_run(tmp_path):
    options = {"controls_formula": "np.log(assets)", "transition_formula": "roa + I(roa**2)"}
    groups = sgdyn.StrategicGroupHMM.from_formula(
        "np.log(current_ratio)", BANKS, 2, entity="bank", time="year", **options
    )
    joint = sgdyn.SarmanovCount.from_formula("incumbent + entrant ~ I(2 * year92)", MARKETS)
    marker = tmp_path / "ran.npy"

    def marking(value):
        """Add a harmless side effect to each stored formula."""
        if isinstance(value, dict) and "formula" in value:
            return value | {"formula": f"I(np.save({str(marker)!r}, 0)) + {value['formula']}"}
        if isinstance(value, dict):
            return {key: marking(item) for key, item in value.items()}
        return list(map(marking, value)) if isinstance(value, list) else value

    for result, table in ((groups.fit(starts=2), BANKS), (joint.fit(), MARKETS)):
        function, (version, kind, state) = result.__reduce__()
        loaded = sgdyn.load(
            io.BytesIO(pickle.dumps(Call(function, (version, kind, marking(state)))))
        )
        assert str(loaded.summary()) == str(result.summary())
        loaded._repr_html_(), loaded.conf_int(), loaded.predict(), loaded.save(io.BytesIO())
        assert not marker.exists()
        loaded.predict(table)
        assert marker.exists()
        marker.unlink()
