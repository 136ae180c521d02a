"""Takes all threads of a grid through a kernel together. A register is an array with one value a thread."""

import math

import numpy as np
import torch

from ptx_emulator import warps
from ptx_emulator.arithmetic import TYPES, compute
from ptx_emulator.memory import WARP, Barriers, Fault, Memory

# An address is its allocation's number, counted from 1, followed by this many bits of offset.
_GLOBAL_BITS, _SHARED_BITS = 40, 20
# A register that nothing wrote holds a NaN, which is also no address.
_UNDEFINED = 0x7FF8_0000_7FC0_0000


def launch(kernel, grid, arguments):
    """Arguments are CPU tensors, integers and None. Each tensor's storage is one allocation."""
    storages = {a.untyped_storage().data_ptr(): a.untyped_storage() for a in arguments if torch.is_tensor(a)}
    allocations = [torch.empty(0, dtype=torch.uint32).set_(storage).numpy() for storage in storages.values()]

    def number(argument):
        if not torch.is_tensor(argument):
            return argument or 0
        start = argument.untyped_storage().data_ptr()
        return (list(storages).index(start) + 1 << _GLOBAL_BITS) + argument.data_ptr() - start

    threads = Threads(kernel, grid, [number(argument) for argument in arguments], allocations)
    with np.errstate(all="ignore"):
        threads.run()
    for allocation, words in zip(allocations, threads.memory["global"].contents(), strict=True):
        allocation[:] = words


class Threads:
    def __init__(self, kernel, grid, numbers, allocations):
        self.kernel, programs = kernel, math.prod(grid)
        self.ids = np.arange(programs * kernel.threads)
        self.barriers = Barriers(programs, kernel.threads)
        shared = [np.zeros(size // 4, np.uint32) for _ in range(programs) for size in kernel.shared.values()]
        self.memory = {
            "global": Memory("global", allocations, self.barriers, written=True),
            "shared": Memory("shared", shared, self.barriers, written=False),
        }
        known = {"%tid.x": self.ids % kernel.threads, "%laneid": self.ids % WARP}
        for axis, size, index in zip(
            "xyz", grid, np.unravel_index(self.ids // kernel.threads, grid), strict=True
        ):
            known |= {f"%nctaid.{axis}": size, f"%ctaid.{axis}": index}
        known |= {name: k + 1 << _SHARED_BITS for k, name in enumerate(kernel.shared)}
        # Triton adds two pointers to scratch memory, which these kernels do not use.
        known |= dict(zip(kernel.parameters, [*numbers, 0, 0], strict=True))
        self.registers = {
            name: np.full(len(self.ids), value).astype(np.uint64) for name, value in known.items()
        }

    def run(self):
        """Where threads branch apart, those that are furthest behind go on, so that they meet again."""
        code = self.kernel.instructions
        positions = np.zeros(len(self.ids), int)
        while (position := positions.min()) < len(code):
            instruction, active = code[position], positions == position
            positions += active
            if guard := instruction.guard:
                active &= self.read(guard.lstrip("!"), "pred") != guard.startswith("!")
            if instruction.name == "bra":
                positions[active] = self.kernel.labels[instruction.operands[0]]
            elif instruction.name == "ret":
                positions[active] = len(code)
            elif active.any():
                self.active = active
                try:
                    self.execute(instruction.name, instruction.modifiers, instruction.operands)
                except Fault as fault:
                    raise Fault(f"{fault}, at `{instruction.text}`") from None

    def read(self, operand, kind):
        if operand not in self.registers:
            self.registers[operand] = np.full(len(self.ids), _bits_of(operand), np.uint64)
        dtype = TYPES[kind]
        bits = self.registers[operand]
        return bits != 0 if kind == "pred" else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def write(self, register, values):
        bits = values.astype(np.uint64) if values.dtype.kind == "i" else values.view(f"u{values.itemsize}")
        self.registers[register] = np.where(self.active, bits, self.read(register, "b64"))

    def execute(self, name, modifiers, operands):
        match name:
            case "ld" if modifiers[0] == "param":
                self.write(operands[0], self.read(operands[1][0], modifiers[-1]))
            case "ld" | "st":
                registers, address = operands if name == "ld" else reversed(operands)
                space = modifiers[0].partition("::")[0]
                self.transfer(
                    name, space, self.address(address, space), np.atleast_1d(registers), modifiers[-1]
                )
            case "ldmatrix" | "stmatrix":
                assert "trans" not in modifiers
                self.together(WARP)
                registers, address = operands if name == "ldmatrix" else reversed(operands)
                for matrix, register in enumerate(registers):
                    own = warps.matrix_addresses(self.address(address, "shared"), matrix)
                    self.transfer(name[:2], "shared", own, [register], "b32")
            case "bar":
                size = WARP if "warp" in modifiers else self.kernel.threads
                self.together(size)
                self.barriers.meet(self.ids[self.active], size)
            case "shfl":
                self.together(WARP)
                assert operands[3:] == ["31", "-1"]
                values, source = self.read(operands[1], "b32"), self.read(operands[2], "s32")
                self.write(operands[0], warps.shuffle(modifiers[1], values, source))
            case "mma":
                self.together(WARP)
                assert "m16n8k8" in modifiers and "tf32" in modifiers
                kinds = zip(operands[1:], ("b32", "b32", "f32"), strict=True)
                result = warps.multiply_tf32(
                    *([self.read(r, kind) for r in matrix] for matrix, kind in kinds)
                )
                for register, values in zip(operands[0], result, strict=True):
                    self.write(register, values)
            case "mov" | "cvta":
                self.move(*operands, modifiers[-1])
            case "prefetch":
                pass
            case _:
                result = compute(name, modifiers, operands[1:], self.read)
                if "ftz" in modifiers and result.dtype == np.float32:
                    result = np.where(np.abs(result) < np.finfo(np.float32).tiny, 0 * result, result)
                self.write(operands[0], result)

    def move(self, target, source, kind):
        """A vector on either side stands for the parts of one register, the lowest first."""
        if isinstance(source, list):
            parts = [self.read(register, f"b{int(kind[1:]) // len(source)}") for register in source]
            self.write(target, np.stack(parts, 1).view(TYPES[kind])[:, 0])
        elif isinstance(target, list):
            parts = self.read(source, kind).view(TYPES[f"b{int(kind[1:]) // len(target)}"])
            for index, register in enumerate(target):
                self.write(register, parts[index :: len(target)].copy())
        else:
            self.write(target, self.read(source, kind))

    def address(self, addends, space):
        return sum(self.read(addend, "s64" if space == "global" else "s32") for addend in addends)

    def transfer(self, direction, space, address, registers, kind):
        """Load or store the registers, which lie side by side in memory."""
        who, dtype = self.ids[self.active], TYPES[kind]
        allocation, offset = np.divmod(
            address[who], 1 << (_GLOBAL_BITS if space == "global" else _SHARED_BITS)
        )
        allocation -= 1
        if space == "shared":
            arrays = len(self.kernel.shared)
            own = (allocation >= 0) & (allocation < arrays)
            allocation = np.where(own, who // self.kernel.threads * arrays + allocation, -1)
        if direction == "st":
            values = np.stack([self.read(register, kind)[who] for register in registers], 1)
            self.memory[space].store(who, allocation, offset, values.view(np.uint32))
        else:
            values = np.zeros((len(self.ids), len(registers)), dtype)
            words = self.memory[space].load(who, allocation, offset, len(registers) * dtype.itemsize // 4)
            values[who] = words.view(dtype)
            for register, column in zip(registers, values.T.copy(), strict=True):
                self.write(register, column)

    def together(self, size):
        groups = self.active.reshape(-1, size)
        if (groups.any(1) != groups.all(1)).any():
            raise Fault(f"only some of {size} threads that must act together do")


def _bits_of(operand):
    """Of a number, where `0f` and `0d` begin the bits of a float, or of a register that nothing wrote."""
    if operand[:2] in ("0f", "0d"):
        return int(operand[2:], 16)
    return int(operand.rstrip("U"), 0) % 2**64 if operand[0] in "-0123456789" else _UNDEFINED
