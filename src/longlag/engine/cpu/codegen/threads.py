"""What each thread of a kernel does for itself: it takes its share of the work, and sets its float mode."""

from typing import Any

from llvmlite import ir

from longlag.engine.cpu.codegen.builder import INT, WORD, Builder, builtin
from longlag.engine.cpu.codegen.target import target

_X86 = target().triple.startswith("x86")
# Subnormal numbers are many times slower, and a vanishing gradient is full of them.
FLUSH_TO_ZERO = 0x8040 if _X86 else 1 << 24


@builtin
def take_share(builder: Builder, job: Any) -> Any:
    """Count up the first field of a job, and return what it was."""
    return builder.atomic_rmw("add", builder.inttoptr(job, WORD.as_pointer()), WORD(1), "monotonic")


@builtin
def float_mode(builder: Builder) -> Any:
    if not _X86:
        return builder.external("llvm.aarch64.get.fpcr", WORD, [])
    slot = builder.variable(INT)
    builder.external("llvm.x86.sse.stmxcsr", ir.VoidType(), [slot])
    return builder.zext(builder.load(slot), WORD)


@builtin
def set_float_mode(builder: Builder, mode: Any) -> None:
    if _X86:
        builder.external(
            "llvm.x86.sse.ldmxcsr", ir.VoidType(), [builder.variable(INT, builder.trunc(mode, INT))]
        )
    else:
        builder.external("llvm.aarch64.set.fpcr", ir.VoidType(), [mode])
