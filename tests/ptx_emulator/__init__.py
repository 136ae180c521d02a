"""Runs the PTX that Triton emits on CPU tensors, in NumPy, and raises `Fault` where a card could go wrong.

It notices races, accesses out of bounds or misaligned, reads of shared memory that nothing wrote, and
barriers or shuffles that only some threads reach. It says nothing about ptxas, the driver or speed.
"""

from ptx_emulator.launch import launch
from ptx_emulator.memory import Fault
from ptx_emulator.parser import parse

__all__ = ["Fault", "launch", "parse"]
