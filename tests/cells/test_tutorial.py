"""The tutorial's own commands, with less training."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def test_the_tutorial_ends_with_a_report_and_a_working_package(tmp_path):
    script = "\n".join(re.findall(r"```bash\n(.*?)```", TUTORIAL.read_text("utf-8"), re.DOTALL))
    script = re.sub(r"max_steps=\d+", "max_steps=3", script).replace("seed=0,1,2", "seed=0")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(commands):
        done = subprocess.run(
            ["bash", "-ec", commands], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert re.search(r"fused +ok, [\d.]+x as fast", run(script))
    assert set(pd.read_csv(tmp_path / "runs/mgu/summary.csv")["cell"]) == {"mgu", "lstm"}
    assert "mgu" in (tmp_path / "runs/mgu/report.html").read_text("utf-8")
    assert (tmp_path / "runs/mgu/0/probe/step_3_length_200/retention.pdf").is_file()

    # A wheel on the path stands in for `pip install`, which would need a network and change the environment.
    run("cd longlag-mgu; python -c 'import setuptools.build_meta as b; b.build_wheel(\"..\")'")
    assert "1 passed" in run("mv longlag-mgu/test_mgu.py .; PYTHONPATH=$(echo $PWD/*.whl) pytest test_mgu.py")
