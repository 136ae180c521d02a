from .saved import SavedRun as SavedRun
from .saved import load_run as load_run
