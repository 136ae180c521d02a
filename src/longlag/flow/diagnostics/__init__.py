"""Measurements that say why a gradient vanishes or lasts. `diagnose` runs them by name."""

from longlag.flow.diagnostics.summary import DIAGNOSTICS, diagnose

__all__ = ["DIAGNOSTICS", "diagnose"]
