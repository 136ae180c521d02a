"""Tables of numbers over time, in many spellings."""

import random
from datetime import datetime, timedelta
from itertools import product

import pandas as pd
import pytest

from longlag import LonglagError
from longlag.data import read_time_series


def read(tmp_path, content, target="sales", **options):
    (tmp_path / "a.csv").write_text(content, encoding="utf-8")
    return read_time_series(tmp_path / "a.csv", target, **options).values[:, 0].tolist()


DAYS = [datetime(1968, 12, 20) + timedelta(days=5 * i) for i in range(30)]
MONTHS = [datetime(1967 + i // 12, 1 + i % 12, 1) for i in range(40)]
HOURS = [datetime(2023, 12, 30) + timedelta(hours=5 * i) for i in range(30)]
SPELLINGS = [
    *(
        (DAYS, "date", s)
        for s in ("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d.%m.%y", "%Y%m%d")
    ),
    *(
        (DAYS, "date", s)
        for s in ("%d%m%Y", "%d-%b-%y", "%d %B %Y", '"%b %dth, %Y"', '"%A, %B %d, %Y"', "%Y年%m月%d日")
    ),
    *((MONTHS, "when", s) for s in ("%Y-%m", "%b-%y", "%B %Y", "%m/%Y", "%YM%m", "%Y %b")),
    *((HOURS, "when", s) for s in ("%Y-%m-%dT%H:%M:%SZ", "%m/%d/%Y %I:%M %p", "%Y-%m-%d %H:%M:%S.%f+01:00")),
    (HOURS, "when", "%Y-%m-%d %H:%M:%S UTC"),
    (MONTHS, "date", "%m.%Y"),
    *((MONTHS, "stamp", s) for s in ("%Y%m", "%Y%m%d", "%m.%Y", "%Y%m%d%H%M")),
    (DAYS, "OrderDate", "%d%m%Y"),
    (MONTHS, "month,year", "%b,%Y"),
    (MONTHS[::4], "when", "%G-W%V"),
    (DAYS, "day,month,year", "%d,%m,%Y"),
    (HOURS, "date,time", "%d/%m/%Y,%H:%M"),
]


@pytest.mark.parametrize(("times", "header", "spelling"), SPELLINGS, ids=[s for _, _, s in SPELLINGS])
def test_shuffled_rows_are_put_in_order(tmp_path, times, header, spelling):
    rows = [f"{time:{spelling}},{i}" for i, time in enumerate(times)]
    random.Random(0).shuffle(rows)
    assert read(tmp_path, "\n".join([f"{header},sales", *rows])) == list(range(len(times)))


@pytest.mark.parametrize(
    "content",
    [
        "date,sales\n2024-01-02,-3.25\n2024-01-01,1204.5\n",
        "Sales\n\nDate;Sales\n01.01.2024;1.204,5\n;\n02.01.2024;\u22123,25\n",
        'date,sales\n2024-01-01,"$1,204.50"\n2024-01-02,($3.25)\n',
        "date\tsales\n2024-01-01\t1\u202f204,5\n2 Jan 2024\t-3,25\n",
        "quarter,sales\nQ1 2024,-3.25\nQ4 2023,1.2045e3\n",
        "date,sales\n2024-01-01T01:00+02:00,1204.5\n2024-01-01T00:00Z,-3.25\n",
        "date,sales\n01/02/2024,-3.25\n01/01/2024,1204.5\n",
        "sales\n1204,5\n-3,25\n",
        "shop,sales\nMay,1204.5\nAnn,-3.25\n",
        "time,sales\n2,-3.25\n1,1204.5\n",
    ],
)
def test_variants_give_the_same_values(tmp_path, content):
    assert read(tmp_path, content) == [1204.5, -3.25]


@pytest.mark.parametrize(
    ("content", "message", "option", "values"),
    [
        (
            "date;sales\n2024-01-01;1.234\n2024-01-02;7\n",
            "row 2, column 'sales'.*task.decimal",
            {"decimal": "comma"},
            [1234, 7],
        ),
        ('sales,x\n7,a\n"1,234",b\n', "row 3, column 'sales'.*task.decimal", {"decimal": "point"}, [7, 1234]),
        (
            "date,sales\n01/02/2024,1\n02/01/2024,2\n",
            "row 2, column 'date'.*task.day_first",
            {"day_first": True},
            [2, 1],
        ),
        (
            "date,sales\n2024-01-01,1\n2024-01-01,2\n",
            "row 3, column 'date': the same time as row 2",
            {"date": ["none"]},
            [1, 2],
        ),
        ("time,sales\n5,1\n9,2\n7,3\n", "'time' may be the time", {"date": ["time"]}, [1, 3, 2]),
        (
            "Monat,sales\nMärz 2024,1\nMai 2024,2\n",
            "row 2, column 'Monat'.*not a date",
            {"date": ["none"]},
            [1, 2],
        ),
        (
            "from,to,sales\n2024-01-02,2024-01-03,1\n2024-01-01,2024-01-04,2\n",
            "task.date",
            {"date": ["from"]},
            [2, 1],
        ),
    ],
)
def test_what_is_ambiguous_asks_for_an_option(tmp_path, content, message, option, values):
    with pytest.raises(LonglagError, match=message):
        read(tmp_path, content)
    assert read(tmp_path, content, **option) == values


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2024-01-03,inf", "row 4, column 'sales': 'inf' is not a number"),
        ("2024-01-03,about 3", "row 4, column 'sales': 'about 3' is not a number"),
        ("2024-01-03,1e999", "row 4, column 'sales': '1e999' is beyond"),
        ('2024-01-03,"2,5"', "row 4, column 'sales': '2,5' has another decimal mark"),
        ("2024-01-03,2,5", "row 4, column 3"),
        (",3", "row 4, column 'date': the date is missing"),
        ("2024-02-30,3", "row 4, column 'date': '2024-02-30' is not a date"),
    ],
)
def test_faults_are_named(tmp_path, row, message):
    with pytest.raises(LonglagError, match=f"a.csv, {message}"):
        read(tmp_path, f"date,sales\n2024-01-01,1.5\n2024-01-02,2\n{row}\n")


@pytest.mark.parametrize(
    ("name", "first", "step"),
    [("Jahr", 1990, 1), ("Zeit", 1_600_000_000, 60), ("created_at", 16 * 10**11, 5)],
)
def test_times_in_digits_need_no_known_name(tmp_path, name, first, step):
    rows = [f"{first + i * step},{i}" for i in (3, 2, 1, 0)]
    assert read(tmp_path, "\n".join([f"{name},sales", *rows]), None) == [0, 1, 2, 3]


def test_measurements_that_look_like_times_order_nothing(tmp_path):
    assert read(tmp_path, "sales,cost,debt\n1,2050,1900000000\n2,1900,1800000000\n3,1700,1700000000\n") == [
        1,
        2,
        3,
    ]


@pytest.mark.parametrize("dates", [("unknown", "2024-01-02", "2024-01-01"), ("16-May", "16-Apr", "15-Dec")])
def test_dates_that_cannot_be_read_are_not_passed_over(tmp_path, dates):
    with pytest.raises(LonglagError, match=f"row 2, column 'when': '{dates[0]}' is not a date"):
        read(tmp_path, "when,sales\n" + "".join(f"{date},1\n" for date in dates))


@pytest.mark.parametrize("spelling", ["%Y-%m", "%d.%m.%Y", "%m/%d/%y", "%b-%y"])
def test_gaps_are_named(tmp_path, caplog, spelling):
    rows = [f"{time:{spelling}},{i}" for i, time in enumerate(MONTHS)]
    read(tmp_path, "\n".join(["date,sales", *rows]))
    assert not caplog.text
    assert read(tmp_path, "\n".join(["date,sales", *rows[:5], *rows[6:]])) == [*range(5), *range(6, 40)]
    assert f"row 7, column 'date': the dates jump from {MONTHS[4]:{spelling}} to" in caplog.text


@pytest.mark.parametrize(
    "content", [",0\n0,5\n1,7\n", ",sales\n0,5\n1,7\n", "Unnamed: 0,ID,sales\n0,9,5\n1,3,7\n"]
)
def test_row_numbers_are_not_forecast(tmp_path, content):
    assert read(tmp_path, content, None) == [5, 7]


def test_the_target_is_found_or_asked_for(tmp_path):
    assert read(tmp_path, "2024-01-02,2\n2024-01-01,1\n", None) == [1, 2]
    assert read(tmp_path, "Report\nyear,sales\n2024,2\n2023,1\n", None) == [1, 2]
    assert read(tmp_path, "month,sales\nJan 2024,NA\nFeb 2024,2\nMar 2024,3\n", None) == [2, 3]
    for target in (None, "sale"):
        with pytest.raises(LonglagError, match=r"task.target to one of: 'sales', 'cost'"):
            read(tmp_path, "sales,cost\n1,2\n3,4\n", target)
    assert read(tmp_path, 'sales\n1\n""\n2\n') == [1, 1, 2]


@pytest.mark.parametrize(
    ("content", "target"),
    [
        ("0\n5.5\n7\n", None),
        ("0,1\n5.5,3\n7,4\n", "0"),
        ("0,1,2\n1,3,5.5\n0,4,7\n", "2"),
        ("date,0\n2024-01-02,7\n2024-01-01,5.5\n", None),
        ("Price,Close,Volume\nTicker,Z,Z\nDate,,\n2024-01-02,7,1\n2024-01-01,5.5,2\n", "Close"),
        ("Price,Close\nTicker,Z\nDate,\n2024-01-02,7\n2024-01-01,5.5\n", None),
        ("Price,Close,Close\nTicker,Y,Z\nDate,,\n2024-01-02,1,7\n2024-01-01,2,5.5\n", "Close Z"),
        ("date,T (degC)\n,degrees\n2024-01-01,5.5\n2024-01-02,7\n", "T (degC)"),
        ("date,x,y\n-,-,kg\n2024-01-01,5.5,1\n2024-01-02,7,2\n", "2"),
        ("Month,Sales\n1-12,5.5\n2-01,7\n", None),
        ("  1   5.5  200.1\n  2   7    203.2 \n", "2"),
        ("# made by a model, in 2024\n# t x\n2 7\n1 5.5\n", None),
        ('"x" "y"\n"1" 5.5 3\n"2" 7 4\n', "x"),
        ("date x\n2024-01-02 7\n2024-01-01 5,5\n", None),
        ("Month,Sales\nJan 2024,5.5\nFeb 2024,7\n\nSales by month, from the shop\n", None),
        ("date,sales,\n2024-01-01,5.5,see below\n2024-01-02,7,\n", None),
        ("Date;Time;x\n14/03/2024;10.00.00;7\n14/03/2024;09.00.00;5,5\n", None),
        ("Date,Time,x\n2024-03-14,1000,7\n2024-03-14,930,5.5\n", None),
        ("Date,Time,x\n2024-03-14,1:00 PM,7\n2024-03-14,12:30 AM,5.5\n", None),
        ("date,x\n2024-01-01,5.5\n2024-01-02,7\n2024-01-01,5.5\n", None),
        ("x;y\n5.500;0.418\n7.000;0.5\n", "x"),
        ("x;y\n5.500;230.092\n7.000;233.680\n", "x"),
    ],
)
def test_layouts_give_the_same_values(tmp_path, content, target):
    assert read(tmp_path, content, target) == [5.5, 7]


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "a.jsonl"])
def test_typed_formats_give_the_same_values(tmp_path, name):
    frame = pd.DataFrame({"sales": [0.1, None, 1e-7]}, pd.Index(HOURS[:3][::-1], name="when"))
    if name == "a.jsonl":
        frame.reset_index().to_json(tmp_path / name, orient="records", lines=True, date_format="iso")
    else:
        (frame.to_excel if name == "a.xlsx" else frame.to_parquet)(tmp_path / name)
    table = read_time_series(tmp_path / name)
    assert (table.values[:, 0].tolist(), table.times.tolist()) == ([1e-7, 1e-7, 0.1], HOURS[:3])


def test_gaps_are_filled_from_the_past_and_counted(tmp_path, caplog):
    cells = ["NA", "1", "?", "-200.0", "4", "", "x"]
    (tmp_path / "a.csv").write_text(
        "year,sales\n" + "".join(f"{2000 + i},{c}\n" for i, c in list(enumerate(cells))[::-1])
    )
    table = read_time_series(tmp_path / "a.csv", missing=["-200", "X"])
    assert table.values[:, 0].tolist() == [1, 1, 1, 4, 4, 4]
    assert table.known.tolist() == [True, False, False, True, False, False]
    assert "is not scored (5 in all)" in caplog.text
    assert "row 8: a row with no past" in caplog.text


def test_a_code_for_gaps_is_pointed_out(tmp_path, caplog):
    read(tmp_path, "\n".join(map(str, ["sales", *range(20), -200, 3, -200])))
    assert "set task.missing=-200 (2 in all)" in caplog.text
    read(tmp_path, "\n".join(map(str, ["sales", *range(20), -9999])))
    assert "set task.missing=-9999" in caplog.text


@pytest.mark.parametrize("minutes", [60, 15])
@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("date", [[], ["none"]])
def test_the_hour_that_repeats_keeps_its_order(tmp_path, minutes, newest_first, date):
    times = pd.date_range("2024-10-26 20:00", periods=50, freq=f"{minutes}min", tz="Europe/Berlin")
    rows = [f"{time:%Y-%m-%d %H:%M},{time.tzname()},{i}" for i, time in enumerate(times)]
    content = "\n".join(["date,zone,sales", *rows[:: -1 if newest_first else 1]])
    assert read(tmp_path, content, date=date) == list(range(50))


@pytest.mark.parametrize("key", [lambda row: row[0], lambda row: row[1], hash])
def test_the_column_that_explains_repeated_dates_names_the_series(tmp_path, key):
    rows = sorted(((shop, day, 100 * shop + day) for shop in (1, 2, 3) for day in range(10, 20)), key=key)
    lines = [
        f"{shop},s{shop},2024-01-{day},{'rain' if day % 2 else 'sun'},{sales}\n" for shop, day, sales in rows
    ]
    (tmp_path / "a.csv").write_text("id,shop,ds,sky,y\n" + "".join(lines))
    table = read_time_series(tmp_path / "a.csv")
    assert table.values[:, 0].tolist() == sorted(sales for _, _, sales in rows)
    assert (table.starts.tolist(), table.names) == ([0, 10, 20], ["1", "2", "3"])


@pytest.mark.parametrize(
    ("header", "row", "starts"),
    [
        ("series_id,sales", "{shop},{i}", [0, 10]),
        ("land,Jahr,sales", "{shop},19{day},{i}", [0, 10]),
        ("season,t,sales", "{shop},{i},{i}", [0]),
    ],
)
def test_series_are_found_without_a_column_called_date(tmp_path, header, row, starts):
    rows = [row.format(shop=shop, day=day, i=i) for i, (shop, day) in enumerate(product("ab", range(10, 20)))]
    (tmp_path / "a.csv").write_text("\n".join([header, *rows]))
    assert read_time_series(tmp_path / "a.csv", "sales").starts.tolist() == starts
    assert len(read_time_series(tmp_path / "a.csv", "sales", date=["none"], series=["none"]).starts) == 1


def test_a_few_rows_that_differ_in_a_remark_are_no_second_series(tmp_path):
    rows = [
        f"{time},{sky},{i}" for i, time in enumerate(HOURS) for sky in ["cloud", "rain"][: 1 + (i % 5 == 0)]
    ]
    assert read(tmp_path, "\n".join(["date,sky,sales", *rows])) == list(range(30))


def test_series_named_by_two_columns_are_asked_for(tmp_path):
    rows = [
        f"2024-01-{day},{shop.upper() if i == 3 else shop},{item},{i}"
        for i, (shop, item, day) in enumerate(product("ab", "xy", range(10, 20)))
    ]
    content = "\n".join(["date,shop,item,sales", *rows[::-1]])
    with pytest.raises(LonglagError, match=r"task.series=\[store,item\]") as error:
        read(tmp_path, content)
    assert "none" not in str(error.value)
    assert read(tmp_path, content, series=["shop", "item"]) == list(range(40))


@pytest.mark.parametrize(
    ("header", "written", "ahead"),
    [
        ("date", "2024-02-26 2024-02-27 2024-02-28", ["2024-02-28", "2024-02-29", "2024-03-01"]),
        ("date", "2023-10 2023-11 2023-12", ["2023-12-01", "2024-01-01", "2024-02-01"]),
        ("date", "20231031 20231130 20231231", ["2023-12-31", "2024-01-31", "2024-02-29"]),
        ("date", "2023Q2 2023Q3 2023Q4", ["2023-10-01", "2024-01-01", "2024-04-01"]),
        (
            "date",
            "2024-05-08 2024-05-09 2024-05-10 2024-05-13 2024-05-15 2024-05-16",
            ["2024-05-16", "2024-05-17", "2024-05-20"],
        ),
        (
            "date",
            "2024-01-01T23:00+01:00 2024-01-02T00:00+01:00",
            ["2024-01-02T00:00:00Z", "2024-01-02T01:00:00Z"],
        ),
        ("date", "01/02/2024 01/03/2024", ["1 after 01/03/2024", "2 after 01/03/2024"]),
        ("year", "2000 2005 2010", ["2010", "2015", "2020"]),
        ("year,month", "2023,11 2023,12", ["2024-01-01", "2024-02-01"]),
        ("shop", "a b", ["1 after row 3", "2 after row 3"]),
    ],
)
def test_dates_go_on_beyond_the_table(tmp_path, header, written, ahead):
    (tmp_path / "a.csv").write_text(f"{header},sales\n" + "".join(f"{cell},5\n" for cell in written.split()))
    table = read_time_series(tmp_path / "a.csv", "sales")
    assert table.ahead(2)[0][-len(ahead) :] == ahead


@pytest.mark.parametrize("spacing", ["BME", "BMS", "BQE", "SMS", "SME", "bh", "h", "28D", "W", "YS", "7min"])
@pytest.mark.parametrize("rows", [40, 43])
def test_future_dates_keep_to_the_calendar(tmp_path, spacing, rows):
    dates = pd.date_range("2021-03-03", periods=rows + 9, freq=spacing)  # a Wednesday, so a weekend shows
    pd.DataFrame({"date": dates[:rows], "sales": 1}).to_csv(tmp_path / "a.csv", index=False)
    assert pd.to_datetime(read_time_series(tmp_path / "a.csv").ahead(9)[0]).tolist() == dates[9:].tolist()


def test_no_date_is_made_up_after_uneven_ones(tmp_path):
    (tmp_path / "a.csv").write_text("date,sales\n" + "".join(f"2024-01-{d:02},1\n" for d in (1, 4, 13, 19)))
    assert read_time_series(tmp_path / "a.csv").ahead(1)[0][-2:] == ["2024-01-19", "1 after 2024-01-19"]


@pytest.mark.parametrize("layout", ["blocks", "mixed", "seconds apart"])
def test_series_that_no_repeated_date_shows_are_not_joined(tmp_path, layout):
    frame = pd.DataFrame({"unit": [1] * 20 + [2] * 20, "sales": [*range(20), *range(100, 120)]})
    if layout == "seconds apart":
        frame["date"] = [time + timedelta(seconds=s) for s in (0, 3) for time in HOURS[:20]]
    if layout == "mixed":
        frame = frame.sort_values("sales", key=lambda sales: sales % 100, kind="stable")
    content = frame.to_csv(index=False)
    with pytest.raises(LonglagError, match=r"column 'unit'.*may name separate series"):
        read(tmp_path, content)
    assert read(tmp_path, content, series=["unit"]) == sorted(frame.sales)
    assert len(read(tmp_path, content, series=["none"])) == 40


def test_a_weekday_is_no_series(tmp_path):
    days = pd.bdate_range("2024-01-01", periods=60)
    frame = pd.DataFrame(
        {"date": days, "weekday": days.day_name(), "sales": 100 * days.day_of_week + days.day}
    )
    assert read(tmp_path, frame.to_csv(index=False)) == frame.sales.tolist()


@pytest.mark.parametrize(
    ("header", "leads", "parts"),
    [("Date,HE", ["2024-01-01", "2024-01-02"], 24), ("Year,MO", [2020, 2021], 12)],
)
def test_hours_or_months_of_any_name_are_not_taken_for_series(tmp_path, header, leads, parts):
    rows = [f"{lead},{part + 1},{i}" for i, (lead, part) in enumerate(product(leads, range(parts)))]
    content = "\n".join([f"{header},sales", *rows])
    with pytest.raises(LonglagError, match="may name series or be a part of the time"):
        read(tmp_path, content)
    assert read(tmp_path, content, date=header.split(",")) == list(range(2 * parts))


@pytest.mark.parametrize(
    ("times", "header", "spelling", "features"),
    [
        (HOURS, "year,month,day,hour", "%Y,%m,%d,%H", ["hour"]),
        (HOURS, "date,hour", "%F,%H", ["hour"]),
        (MONTHS, "year,month", "%Y,%m", ["year", "month"]),
    ],
)
def test_a_feature_may_be_a_part_of_the_date(tmp_path, times, header, spelling, features):
    rows = [f"{time:{spelling}},{i}" for i, time in enumerate(times)]
    content = "\n".join([f"{header},sales", *rows[::-1]])
    assert read(tmp_path, content, features=features) == list(range(len(times)))


def test_a_merged_name_stands_for_each_column_below_it(tmp_path):
    names = pd.MultiIndex.from_product([["Close", "Open"], ["Y", "Z"]], names=["Price", "Ticker"])
    frame = pd.DataFrame([[1, 2, 3, 4], [5, 6, 7, 8]], pd.Index(DAYS[:2], name="Date"), names)
    frame.to_excel(tmp_path / "a.xlsx")
    assert read_time_series(tmp_path / "a.xlsx", "Close Z").values[:, 0].tolist() == [2, 6]
    with pytest.raises(LonglagError, match="'Close Y', 'Close Z'"):
        read_time_series(tmp_path / "a.xlsx", "Close")
