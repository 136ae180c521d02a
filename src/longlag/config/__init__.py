"""The names, types and ranges of a run's config. The defaults are in conf/."""

from longlag.config.sections import Config

__all__ = ["Config"]
