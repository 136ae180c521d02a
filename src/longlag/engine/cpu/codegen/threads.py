"""What each thread of a kernel does for itself: it takes its share, sets its float mode, and waits."""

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


@builtin
def swap_if(builder: Builder, address: Any, old: int, new: int) -> Any:
    """Whether this thread was the one that changed an integer from `old` to `new`."""
    result = builder.cmpxchg(builder.pointer(address, WORD), WORD(old), WORD(new), "acq_rel", "acquire")
    return builder.extract_value(result, 1)


@builtin
def peek(builder: Builder, address: Any) -> Any:
    """An integer that another thread writes, and with it all that the thread wrote before."""
    return builder.load_atomic(builder.pointer(address, WORD), "acquire", 8, typ=WORD)


@builtin
def publish(builder: Builder, address: Any, value: Any) -> None:
    builder.store_atomic(builder.word(value), builder.pointer(address, WORD), "release", 8)


@builtin
def wait(builder: Builder, turn: Any) -> None:
    """One turn of a waiting loop. Now and then it hands the core over, in case threads outnumber cores."""
    with builder.if_then(builder.icmp_signed("==", builder.and_(turn, WORD(63)), WORD(63))):
        builder.external("sched_yield", INT, [])
    if _X86:
        builder.external("llvm.x86.sse2.pause", ir.VoidType(), [])
