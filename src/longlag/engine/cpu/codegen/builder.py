"""Writes the LLVM instructions of one function. An address is an integer that counts floats."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

FLOAT, DOUBLE, INT, WORD = ir.FloatType(), ir.DoubleType(), ir.IntType(32), ir.IntType(64)


class Builder(ir.IRBuilder):
    def __init__(self, block: Any, float_bytes: int) -> None:
        super().__init__(block)
        self.float_bytes = float_bytes
        self.real = FLOAT if float_bytes == 4 else DOUBLE

    def bytes(self, floats: Any) -> Any:
        return self.shl(self.word(floats), WORD(self.float_bytes.bit_length() - 1))

    def word(self, value: Any) -> Any:
        """A Python number, a truth value or an integer, as a 64-bit integer."""
        if isinstance(value, int):
            return WORD(int(value))
        return value if value.type == WORD else self.zext(value, WORD)

    def truth(self, value: Any) -> Any:
        value = self.word(value)
        return self.icmp_signed("!=", value, WORD(0))

    def pointer(self, address: Any, kind: Any) -> Any:
        """The first term of a sum becomes the base, so that LLVM folds the others into the access."""
        address, offsets = self.word(address), []
        while getattr(address, "opname", None) == "add":
            address, offset = address.operands
            offsets.append(offset)
        place = self.inttoptr(self.bytes(address), self.real.as_pointer())
        for offset in reversed(offsets):
            place = self.gep(place, [offset])
        return self.bitcast(place, kind.as_pointer())

    def variable(self, kind: Any, value: Any = None) -> Any:
        """A slot that LLVM turns into a register, which it does only for those of the entry block."""
        with self.goto_entry_block():
            slot = self.alloca(kind)
        if value is not None:
            self.store(value, slot)
        return slot

    def external(self, name: str, result: Any, args: Sequence[Any]) -> Any:
        """Call an intrinsic of LLVM's or a function of the C library."""
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.call(self.module.globals.get(name) or ir.Function(self.module, kind, name), args)

    def splat(self, scalar: Any, count: int) -> Any:
        first = self.insert_element(ir.VectorType(scalar.type, count)(ir.Undefined), scalar, INT(0))
        return self.shuffle(first, [0] * count)

    def shuffle(self, vector: Any, lanes: Sequence[int], other: Any = None) -> Any:
        """The given lanes of `vector` followed by `other`, which is zeros by default."""
        mask = ir.VectorType(INT, len(lanes))([INT(lane) for lane in lanes])
        return self.shuffle_vector(vector, vector.type(None) if other is None else other, mask)

    def prefetch(self, place: Any, nearest: bool = False) -> None:
        """Ask for a cache line, into the first level or the second. Any address is safe."""
        bytes_at = self.bitcast(place, ir.IntType(8).as_pointer())
        self.external("llvm.prefetch.p0", ir.VoidType(), [bytes_at, INT(0), INT(2 + nearest), INT(1)])

    @contextlib.contextmanager
    def loop_while(self, condition: Callable[[], Any]) -> Iterator[None]:
        test, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        self.cbranch(self.truth(condition()), body, end)
        self.position_at_end(body)
        yield
        self.branch(test)
        self.position_at_end(end)

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Any]:
        """Python's `range`. Only a step that is a Python number may be negative."""
        counter, before = (
            self.variable(WORD, self.word(start)),
            ">" if isinstance(step, int) and step < 0 else "<",
        )
        with self.loop_while(lambda: self.icmp_signed(before, self.load(counter), self.word(stop))):
            index = self.load(counter)
            yield index
            self.store(self.add(index, self.word(step), flags=["nsw"]), counter)


@dataclass(frozen=True)
class Builtin:
    """A function of the kernels' language, which writes its own instructions."""

    emit: Callable[..., Any]


def builtin(emit: Callable[..., Any]) -> Any:
    """Make `emit(builder, *arguments)` callable from a kernel, without the builder."""
    return Builtin(emit)
