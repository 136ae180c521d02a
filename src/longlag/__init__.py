"""Experiments on recurrent cells.

Names load on first use, so that `longlag report` and `longlag --help` do not pay for torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
