"""The one owner of a run's files. Importing it does not import torch."""
