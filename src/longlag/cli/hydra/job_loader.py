"""The config loader that a sweep hands to Hydra's launchers."""

from typing import Any

import cloudpickle
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException


class JobLoader:
    """Hydra's loader, except that it shares work between the jobs of a sweep.

    Composing a config from its files takes as long as a short job trains. So jobs that differ only in plain
    values, such as a seed or a rate, start from copies of one composed config.
    """

    def __init__(self, loader: ConfigLoader) -> None:
        self.loader = loader
        self._composed: dict[tuple[str, ...], bytes] = {}

    def __getattr__(self, name: str) -> Any:
        if "loader" not in vars(self):  # while a launcher's worker unpickles it
            raise AttributeError(name)
        return getattr(self.loader, name)

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        parsed = OverridesParser.create().parse_overrides(sweep_overrides)
        plain = [override for override in parsed if _is_plain(override, parsed)]
        others = tuple(str(override.input_line) for override in parsed if override not in plain)
        try:
            if others not in self._composed:
                self._composed[others] = cloudpickle.dumps(
                    self.loader.load_sweep_config(master_config, list(others))
                )
            config = cloudpickle.loads(self._composed[others])
            for override in plain:
                OmegaConf.update(config, override.key_or_group, override.value())
        except OmegaConfBaseException:  # Hydra words the error
            return self.loader.load_sweep_config(master_config, sweep_overrides)
        own = [override for override in parsed if not override.is_hydra_override()]
        config.hydra.overrides.task = [override.input_line for override in own]
        style = config.hydra.job.config.override_dirname
        named = sorted(str(o.input_line) for o in own if o.key_or_group not in style.exclude_keys)
        config.hydra.job.override_dirname = style.item_sep.join(named).replace("=", style.kv_sep)
        return config


def _is_plain(override: Override, among: list[Override]) -> bool:
    """Whether it sets one key, which is no group, and which no other override touches."""
    key = override.key_or_group
    others = [other.key_or_group for other in among if other is not override]
    return (
        override.type is OverrideType.CHANGE
        and override.package is None
        and ("." in key or key == "seed")
        and not isinstance(override.value(), dict)
        and not any(
            f"{other}.".startswith(f"{key}.")
            or (key.startswith(f"{other}.") and not _is_choice(other, among))
            for other in others
        )
    )


def _is_choice(key: str, among: list[Override]) -> bool:
    """Hydra applies a group's choice before any value, wherever it stands."""
    return all(isinstance(o.value(), str) and not o.is_delete() for o in among if o.key_or_group == key)
