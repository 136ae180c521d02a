"""Loads compiled routines and runs them on torch's threads."""

import ctypes
import functools
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import torch

from longlag.engine import cache
from longlag.engine.cpu.target import target

_Routine = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    host = target()
    return llvm.Target.from_triple(host.triple).create_target_machine(
        host.cpu, host.features, opt=3, jit=True
    )


@functools.cache
def _load(source: str) -> Any:
    """An LLVM engine that holds a module's `ROUTINES`. It lives as long as the process."""

    def build() -> bytes:
        from longlag.engine.cpu.compiler import compile_source  # imports Numba, which a cached kernel spares

        return compile_source(source, _machine())

    key = f"{target()} {llvmlite.__version__} {cache.source_digest(Path(__file__).parent)}\n{source}"
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(cache.cached(key, build)))
    engine.finalize_object()
    return engine


@functools.cache
def routine(name: str, source: str = "from longlag.engine.cpu.loops import ROUTINES") -> int:
    """The address of a generated routine, or of one that all cells share."""
    return int(_load(source).get_function_address(name))


@functools.cache
def _openmp() -> Any:
    """The entry to torch's own OpenMP team, if it has one. A second team would fight it for the cores."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if entry is not None:
        entry.argtypes, entry.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return entry


def run(name: str, job: tuple[int, ...], shares: int) -> None:
    """Call a shared routine on a thread of torch's for each share, without the interpreter's lock."""
    words, address, threads = array("q", job), routine(name), min(shares, torch.get_num_threads())
    argument = words.buffer_info()[0]
    if threads == 1:
        _Routine(address)(argument)
    elif openmp := _openmp():
        openmp(address, argument, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(_Routine(address), [argument] * threads))
