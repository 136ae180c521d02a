"""The configs of a sweep's jobs, composed quickly."""

from typing import Any

import cloudpickle
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, open_dict


class JobConfigs:
    """Stands in for the loader's `load_sweep_config`, which takes longer than a short job trains.

    Hydra reads and merges every file twice for each job. This does so once for each choice of groups, and
    then applies a job's values as Hydra does.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._is_group: dict[str, bool] = {}
        self._bases: dict[tuple[str, ...], bytes] = {}
        self._folders: dict[tuple[str, ...], dict[str, str]] = {}

    def move(self, number: int, overrides: list[str], folder: str) -> None:
        """Give a job another folder than the one of its number."""
        self._folders.setdefault(tuple(overrides), {})[f"job{number}"] = folder

    def __call__(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        parsed = OverridesParser.create().parse_overrides(sweep_overrides)
        for key in {override.key_or_group for override in parsed} - self._is_group.keys():
            unseen = bool(master_config.hydra.searchpath) and "." not in key  # it may be a group there
            self._is_group[key] = (
                unseen or key.startswith("hydra") or self.loader.repository.group_exists(key)
            )
        groups = tuple(str(o.input_line) for o in parsed if self._is_group[o.key_or_group])
        if groups not in self._bases:
            base = ConfigLoaderImpl.load_sweep_config(self.loader, master_config, list(groups))
            self._bases[groups] = cloudpickle.dumps(base)
        config = cloudpickle.loads(self._bases[groups])
        values = [override for override in parsed if not self._is_group[override.key_or_group]]
        ConfigLoaderImpl._apply_overrides_to_config(values, config)
        own = [override for override in parsed if not override.is_hydra_override()]
        config.hydra.overrides.task = [override.input_line for override in own]
        config.hydra.job.override_dirname = get_overrides_dirname(
            own, **config.hydra.job.config.override_dirname
        )
        if folders := self._folders.get(tuple(sweep_overrides)):
            with open_dict(config.hydra.sweep):  # the launcher sets the job's number afterwards
                config.hydra.sweep.folders = folders
            config.hydra.sweep.subdir = (
                "${oc.select:hydra.sweep.folders.job${hydra.job.num},${hydra.job.num}}"
            )
        return config
