from .frames import Runs as Runs
from .frames import load_runs as load_runs
from .write.report import write_report as write_report
