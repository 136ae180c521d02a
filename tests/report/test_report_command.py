"""`longlag report` from its arguments to its files."""

import csv
import os
import re
import resource
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from report.fake_runs import write_run

from longlag import LonglagError
from longlag.cli.commands.report import main

ODD = "=1+<script>alert(1)</script>$\\x$[/red]"
FIGURES = ("learning_curves", "lag_profiles", "heat_maps")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def rows_of(folder):
    with (folder / "summary.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_bare_run(path, **options):
    """A run with nothing to draw, which keeps a report quick."""
    (write_run(path, slope=None, status="failed", **options) / "metrics.csv").unlink()


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """The directory and the output of a report that ran in a new interpreter, on an ASCII terminal."""
    folder = tmp_path_factory.mktemp("report")
    for seed in range(2):
        write_run(folder / f"a{seed}", "gru", seed, solved_at=50, test=0.004 + seed / 500)
        write_run(folder / f"b{seed}", ODD, seed, slope=(-1, -2))
        write_run(folder / f"c{seed}", ODD, seed, config={"task.path": "-データ\x1b[2J\n"}, slope=None)
    write_run(folder / "d", seed=2, status="failed", result={"error": "KeyError: <img src=x>"})
    program = (
        "import sys; from longlag.cli.commands.report import main; main(sys.argv[1:]);"
        "assert not {'torch', 'pytorch_lightning', 'hydra', 'wandb'} & sys.modules.keys()"
    )
    command = [sys.executable, "-c", program, folder]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert (done.returncode, done.stderr) == (0, "")
    return folder, done.stdout


def test_the_terminal_has_the_table_the_verdict_and_the_failure(report):
    folder, output = report
    assert re.search(r"^gru\W+2/2\W+1 failed\W+50\W+0.5\W+0.00500 \[0, 0.018\]\W+0.167\W+1,234", output, re.M)
    assert f"A possible cause: the gradient of {ODD} vanishes" in output
    assert "failed at step 100: KeyError: <img src=x>" in output
    assert "\x1b" not in output
    assert output.endswith(f"Report of 7 runs in 3 groups: {folder / 'report.html'}\n")


def test_the_page_is_one_file_in_which_names_stay_text(report):
    page = Page((report[0] / "report.html").read_text("utf-8"))
    assert ODD in page.text and "データ" in page.text
    assert "script" not in page.tags and page.tags.count("img") == len(FIGURES)
    assert all(address.startswith("data:") for address in page.addresses)


def test_a_spreadsheet_finds_no_formula_in_the_csv(report):
    rows = rows_of(report[0])
    assert {row["cell"] for row in rows} == {"gru", f"'{ODD}"}
    assert "'-データ\x1b[2J\n" in {row["task.path"] for row in rows}
    assert [float(row["log10_gradient_after"]) < 0 for row in rows if row["cell"] == "gru"] == [True]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex with booktabs")
def test_the_latex_table_compiles_whatever_the_names(tmp_path):
    for index, cell in enumerate([ODD, "[a_b]&50%#~^{", "*é--データ", "\\input{x}\n"]):
        write_bare_run(tmp_path / str(index), cell=cell)
    main([str(tmp_path)])
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{summary}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_latex_table_escapes_names(report):
    table = (report[0] / "summary.tex").read_text("ascii")
    assert r"{=1+\textless{}script\textgreater{}alert(1)" in table and r"\$\textbackslash{}x\$" in table
    assert "{gru} & 2/2 & 1 failed & 50 & 0.00500 [0, 0.018] & 0.167 & 1,234" in table


def test_figures_are_saved_for_a_paper(report):
    for name in FIGURES:
        assert (report[0] / "figures" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        pdf = (report[0] / "figures" / f"{name}.pdf").read_bytes()
        assert b"/FontFile2" in pdf and b"/Type3" not in pdf


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_decodes_every_picture(report, tmp_path):
    # The page allows no script, so one in a page around it does the measuring.
    (tmp_path / "frame.html").write_text(
        f'<iframe src="{(report[0] / "report.html").as_uri()}" onload="document.title = '
        '[...this.contentDocument.images].map(image => image.naturalWidth > 500)"></iframe>'
    )
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += [
        "--disable-background-networking",
        "--disable-component-update",
        "--allow-file-access-from-files",
    ]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [
        "chromium",
        *flags,
        f"--user-data-dir={tmp_path}",
        "--dump-dom",
        (tmp_path / "frame.html").as_uri(),
    ]
    assert "<title>true,true,true</title>" in subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.parametrize("room", [20, 1500])
def test_a_full_disk_leaves_the_earlier_report_whole(tmp_path, room, capsys):
    write_bare_run(tmp_path / "0")
    main([str(tmp_path)])
    before = {file: file.read_bytes() for file in tmp_path.glob("[!.]*.*")}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(LonglagError, match="Cannot write in"):
            main([str(tmp_path)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(before) == 3 and {file: file.read_bytes() for file in tmp_path.glob("[!.]*.*")} == before


def test_out_and_where(tmp_path):
    for lr in (0.001, 0.01, 0.1):
        write_bare_run(tmp_path / "runs" / str(lr), lr=lr)
    arguments = ["--where", "optimizer.lr=1e-3,0.1", "--where", "cell=gru", "--out", str(tmp_path / "out")]
    assert main([str(tmp_path / "runs"), *arguments]) == 0
    assert [row["group"] for row in rows_of(tmp_path / "out")] == ["gru lr=0.001", "gru lr=0.1"]
    assert not (tmp_path / "runs" / "report.html").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--where", "task.lenght=20"], "Did you mean 'task.length'"),
        (["--where", "task.length=7"], "Choices: 20"),
        (["--where", "gru"], "KEY=VALUE"),
        (["--out", "0/config.yaml"], "Cannot write in 0/config.yaml"),
    ],
)
def test_bad_arguments_get_a_short_message(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_bare_run(tmp_path / "0")
    with pytest.raises(LonglagError, match=message):
        main([".", *arguments])


def test_a_narrow_terminal_loses_columns_and_no_digits(tmp_path, monkeypatch, capsys):
    metrics = {"test/loss": 0.25, "test/accuracy": 0.875, "test/calibration_error": 0.125}
    known = {"status": "finished", "solved": None, "metrics": metrics, "baseline_metrics": {"accuracy": 0.5}}
    write_bare_run(tmp_path / "0")
    write_bare_run(tmp_path / "1", task="text", result=known)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "84")
    main([str(tmp_path)])
    output = capsys.readouterr().out
    row = next(line for line in output.splitlines() if line.startswith("gru text"))
    assert len(row) <= 84 and row.split()[-5:] == ["0.25", "0.167", "0.875", "0.5", "1,234"]
