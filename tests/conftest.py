import os
import signal
import textwrap

import pytest


@pytest.fixture(autouse=True, scope="session")
def _private_wandb(tmp_path_factory):
    """No test sees the developer's wandb settings, so none can go online."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        del os.environ[name]
    folder = str(tmp_path_factory.mktemp("wandb"))
    os.environ.update(WANDB_CONFIG_DIR=folder, WANDB_CACHE_DIR=folder, WANDB_ERROR_REPORTING="false")


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_is_heard():
    """A shell starts background jobs with SIGINT ignored, and the commands under test would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def add_plugin(tmp_path, monkeypatch):
    """Work in an empty directory, with a function that writes ./plugins/NAME.py for this test alone."""
    from longlag.registry import blocks, cells, tasks

    monkeypatch.chdir(tmp_path)

    def add(name, source):
        path = tmp_path / "plugins" / f"{name}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    yield add
    for registry in (blocks, cells, tasks):
        for name, plugin in list(registry._plugins.items()):
            if plugin.file and plugin.file.is_relative_to(tmp_path.resolve()):
                del registry._plugins[name]
