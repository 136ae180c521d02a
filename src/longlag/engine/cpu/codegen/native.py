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

from longlag.engine.cpu.codegen import cache
from longlag.engine.cpu.codegen.target import target
from longlag.engine.cpu.codegen.translate import translate

_Routine = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    host = target()
    return llvm.Target.from_triple(host.triple).create_target_machine(
        host.cpu, host.features, opt=3, jit=True
    )


def _compile(source: str, float_bytes: int) -> bytes:
    """The object code of a module's `ROUTINES`."""
    machine, module = _machine(), llvm.parse_assembly(str(translate(source, float_bytes)))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The source has its vectors and its unrolling already, so little is left to do before code generation.
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


@functools.cache
def _load(source: str, float_bytes: int) -> Any:
    """An LLVM engine that holds a module's `ROUTINES`. It lives as long as the process."""
    code = cache.source_digest(Path(__file__).parents[1])
    key = f"{target()} {float_bytes} {llvmlite.__version__} {code}\n{source}"
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(
        llvm.ObjectFileRef.from_data(cache.cached(key, lambda: _compile(source, float_bytes)))
    )
    engine.finalize_object()
    return engine


@functools.cache
def routine(name: str, source: str, float_bytes: int) -> int:
    """The address of one of the `ROUTINES` that the source defines or imports."""
    return int(_load(source, float_bytes).get_function_address(name))


@functools.cache
def _openmp() -> Any:
    """The entry to torch's own OpenMP team, if it has one. A second team would fight it for the cores."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if entry is not None:
        entry.argtypes, entry.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return entry


def run(address: int, job: tuple[int, ...], shares: int) -> None:
    """Call a routine on a thread of torch's for each share, without the interpreter's lock."""
    words, threads = array("q", job), min(shares, torch.get_num_threads())
    argument = words.buffer_info()[0]
    if threads == 1:
        _Routine(address)(argument)
    elif openmp := _openmp():
        openmp(address, argument, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(_Routine(address), [argument] * threads))
