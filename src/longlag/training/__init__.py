"""Training and the run directory. Names load on first use, so opening a run does not import Lightning."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
