"""Tables of numbers over time, in many spellings."""

import random
from datetime import datetime, timedelta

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
            {"date": "none"},
            [1, 2],
        ),
        ("time,sales\n5,1\n9,2\n7,3\n", "'time' may be the time", {"date": "time"}, [1, 3, 2]),
        (
            "Monat,sales\nMärz 2024,1\nMai 2024,2\n",
            "row 2, column 'Monat'.*not a date",
            {"date": "none"},
            [1, 2],
        ),
        (
            "from,to,sales\n2024-01-02,2024-01-03,1\n2024-01-01,2024-01-04,2\n",
            "task.date",
            {"date": "from"},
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
        ("2024-01-03,", "row 4, column 'sales': the value is missing"),
        ("2024-01-03,NaN", "row 4, column 'sales': the value is missing"),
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
    with pytest.raises(LonglagError, match="row 2, column 'sales': the value is missing"):
        read(tmp_path, "month,sales\nJan 2024,NA\nFeb 2024,2\nMar 2024,3\n", None)
    for target in (None, "sale"):
        with pytest.raises(LonglagError, match=r"task.target to one of: 'sales', 'cost'"):
            read(tmp_path, "sales,cost\n1,2\n3,4\n", target)
    with pytest.raises(LonglagError, match="row 3, column 'sales': the value is missing"):
        read(tmp_path, 'sales\n1\n""\n2\n')
