"""The user's ./conf, whose files come before the stock ones."""

import sys
from importlib import resources
from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from longlag.runs.plugins import registries

STOCK_PATH = "pkg://longlag.conf"
_STOCK = Path(str(resources.files("longlag.conf"))).resolve()


class LocalConf(SearchPathPlugin):
    """Hydra's --config-dir comes last, so a user's file would lose to a stock one of its name."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if (folder := _local()) and any(entry.path == STOCK_PATH for entry in search_path.get_path()):
            search_path.prepend("longlag", f"file://{folder}", SearchPathQuery(path=STOCK_PATH))


def use_local_conf() -> str:
    """Put ./conf on Hydra's search path, and return the name under which longlag's main config is found."""
    Plugins.instance().register(LocalConf)
    if not (folder := _local()):
        return "config"
    for stock in sorted(_STOCK.glob("*/*.yaml")):
        own = folder / stock.relative_to(_STOCK)
        if own.is_file() and own.read_bytes() != stock.read_bytes():
            print(f"note: conf/{stock.relative_to(_STOCK)} hides the stock one.", file=sys.stderr)
    if not (folder / "config.yaml").exists():
        return "config"
    ConfigStore.instance().store("longlag", OmegaConf.load(_STOCK / "config.yaml"))  # that is another app's
    return "longlag"


def group_names() -> set[str]:
    folders = [group for root in (_STOCK, _local()) if root for group in root.glob("[!_.]*/")]
    return {*registries(), *(folder.name for folder in folders), "hydra/launcher", "hydra/sweeper"}


def _local() -> Path | None:
    folder = Path("conf").resolve()
    return folder if folder.is_dir() and folder != _STOCK else None
