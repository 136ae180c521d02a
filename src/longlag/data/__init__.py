"""What tasks are made of: readers of users' files, and the bases of generated and stored tasks."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
