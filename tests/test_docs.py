"""The manual's commands and snippets, page by page from an empty directory, with less training.

Blocks marked `bash` or `python` are run. One that needs a network, a clone or a long time is marked `text`.
"""

import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

from longlag.cli import COMMANDS, main
from longlag.registry import blocks, cells, tasks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TESTED_ELSEWHERE = {"tutorial.md"}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
LIMITS = {"trainer.max_steps": 2, "trainer.limit_val_batches": 1, "trainer.limit_test_batches": 1}


def runnable(page):
    return [block for block in FENCED.finditer(page.read_text("utf-8")) if block[1] in ("bash", "python")]


def shortened(line):
    """A command's arguments. Its own limits keep their order, so a run that a page extends is extended."""
    line = re.sub(r"(?<=trainer.max_steps=)\d+", lambda steps: str(int(steps[0]) // 50 + 1), line)
    words = shlex.split(line, comments=True)[1:]
    overrides = [index for index, word in enumerate(words) if "=" in word and not word.startswith("-")]
    if words and words[0] in COMMANDS:
        return words
    end = overrides[-1] + 1 if overrides else len(words)  # Hydra takes its overrides in one row
    limits = [f"{key}={value}" for key, value in LIMITS.items() if f"{key}=" not in line]
    return [*words[:end], *limits, *words[end:]]


def run_bash(block):
    """Lines that call longlag run in this process, which saves seconds of imports each."""
    assert not re.search(r"\b(pip|git|curl|wget) ", block), "A block that needs a network is marked `text`."
    for part in re.split(r"^(longlag\b.*)\n", block.replace("\\\n", " "), flags=re.MULTILINE):
        if part.startswith("longlag"):
            assert main(shortened(part)) == 0, part
        elif part.strip():
            subprocess.run(["bash", "-euo", "pipefail", "-c", part], check=True)


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """An empty directory with no network, and the module in which a page's snippets run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("LONGLAG_DATA", str(tmp_path / "no-downloads"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"A block needs {host}."))
    module = ModuleType("snippets")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    yield module
    for registry in blocks, cells, tasks:
        for name, plugin in list(registry._plugins.items()):
            written = plugin.file and plugin.file.is_relative_to(tmp_path.resolve())
            if written or plugin.cls.__module__ == module.__name__:
                del registry._plugins[name]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if runnable(page) and page.name not in TESTED_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_the_blocks_of_a_page_run_in_order(page, reader):
    for block in runnable(page):
        if block[1] == "bash":
            run_bash(block[2])
        else:
            above = "\n" * block.string.count("\n", 0, block.start(2))  # a traceback then shows the page
            exec(compile(above + block[2], page, "exec"), vars(reader))


def test_a_block_with_a_wrong_command_fails(reader):
    with pytest.raises(AssertionError, match="lenght"):
        run_bash("longlag task.lenght=5\n")
    with pytest.raises(subprocess.CalledProcessError):
        run_bash("cat missing.txt\necho done\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    def prose(path):
        return FENCED.sub("", path.read_text("utf-8"))

    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target).lower(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings}, file
