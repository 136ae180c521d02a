"""docs/reference.md names all that is public."""

import importlib
import re
from pathlib import Path

import pytest

import longlag

NAMED = set(
    re.findall(
        r"\w+",
        " ".join(
            re.findall(r"`([^`]*)`", (Path(__file__).parents[1] / "docs/reference.md").read_text("utf-8"))
        ),
    )
)


@pytest.mark.parametrize(
    "package", ["longlag", "longlag.data", "longlag.nn", "longlag.report", "longlag.training"]
)
def test_every_exported_name_has_an_entry(package):
    assert set(importlib.import_module(package).__all__) - NAMED == set()


@pytest.mark.parametrize("base", ["Cell", "Task"])
def test_every_member_that_a_plugin_can_define_has_an_entry(base):
    members = {name for name in vars(getattr(longlag, base)) if not name.startswith("_")}
    assert members - NAMED - {"forward"} == set()
