"""Numba source to machine code that needs neither Numba nor Python to run."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numba

# Without reference counts or checks for division by zero, compiled code never calls back into Python.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}


def compile_source(source: str, machine: Any) -> bytes:
    """The object code of a generated module's `ROUTINES`."""
    namespace: dict[str, Any] = {"__name__": "longlag_kernel"}
    exec(compile(source, "<longlag kernel>", "exec"), namespace)
    return _object_code(namespace["ROUTINES"], machine)


def _object_code(routines: Sequence[Callable[..., None]], machine: Any) -> bytes:
    modules = []
    for routine in routines:
        signature = numba.void(*[numba.int64] * len(inspect.signature(routine).parameters))
        compiled = numba.cfunc(signature, **OPTIONS)(routine)
        module = llvm.parse_assembly(compiled.inspect_llvm())
        for value in (*module.functions, *module.global_variables):
            if value.name == compiled.native_name:
                value.name = routine.__name__
            elif not value.is_declaration:
                value.linkage = "internal"
        modules.append(module)
    for module in modules[1:]:
        modules[0].link_in(module)
    # With everything internal, LLVM sees that nothing raises, and drops Numba's calls into Python.
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(modules[0], llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(modules[0]))
