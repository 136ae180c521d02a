"""What an installation gets. The other tests see the checkout, where nothing can be missing."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PLACES = {"src/longlag": "longlag", "conf": "longlag/conf", "plugins": "longlag/plugins"}


def test_the_wheel_holds_every_module_config_and_template(tmp_path):
    expected = set()
    for source, place in PLACES.items():
        copy = tmp_path / source
        shutil.copytree(ROOT / source, copy, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        expected |= {
            f"{place}/{file.relative_to(copy).as_posix()}" for file in copy.rglob("*") if file.is_file()
        }
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    done = subprocess.run([sys.executable, "-c", build], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (file,) = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(file) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        (scripts,) = (name for name in wheel.namelist() if name.endswith("/entry_points.txt"))
        assert "longlag = longlag.cli:main" in wheel.read(scripts).decode()
    assert {"longlag/conf/experiment/quickstart.yaml", "longlag/plugins/cells/lstm.py"} < expected
