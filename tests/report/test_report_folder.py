"""longlag replaces and removes only the files that it wrote."""

import shutil

import pytest
from report.fake_runs import write_run

from longlag import LonglagError
from longlag.report import write_report
from longlag.report.write.folder import RECORD, write_files
from longlag.report.write.predictions import write_predictions


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reported")
    write_report(write_run(folder / "0", slope=None).parent)
    return folder


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(
    "name", ["summary.csv", "report.html", "figures/learning_curves.png", "figures/learning_curves.pdf"]
)
def test_a_users_file_stops_the_writing_and_nothing_changes(reported, tmp_path, name, recorded):
    folder = shutil.copytree(reported, tmp_path / "copy")
    files = {str(path.relative_to(folder)): b"new" for path in contents(folder) if path.name != RECORD}
    (folder / name).write_text("mine")
    if not recorded:
        (folder / RECORD).unlink()
    before = contents(folder)
    with pytest.raises(LonglagError, match=f"{name}.* did not write"):
        write_files(folder, {key: value for key, value in files.items() if not key.startswith("0")})
    assert contents(folder) == before


@pytest.mark.parametrize("recorded", [True, False])
def test_a_report_is_refreshed_and_loses_only_its_own_stale_figures(reported, tmp_path, recorded):
    folder = shutil.copytree(reported, tmp_path / "copy")
    (folder / "figures" / "heat_maps.pdf").write_text("mine")
    (folder / "0" / "metrics.csv").unlink()
    if not recorded:
        (folder / RECORD).unlink()
    assert "metrics.csv is missing" in write_report(folder).read_text()
    assert list(contents(folder / "figures").values()) == [b"mine"]


def test_a_file_that_was_edited_since_is_the_users(tmp_path):
    rows = [{"source": "a", "prediction": "yes", "probability": 1}]
    (table,) = write_predictions(tmp_path, "new.txt", rows, [], 1)
    write_predictions(tmp_path, "new.txt", rows * 2, [], 2)
    table.write_bytes(edited := table.read_bytes() + b"b,no,1\r\n")
    with pytest.raises(LonglagError, match="changed since"):
        write_predictions(tmp_path, "new.txt", rows, [], 1)
    assert table.read_bytes() == edited and edited.count(b"yes") == 2
