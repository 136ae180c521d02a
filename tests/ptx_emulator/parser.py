"""Reads the text of one kernel."""

import re
from typing import NamedTuple


class Instruction(NamedTuple):
    """`@!%p1 ld.global.v2.b32 {%r1, %r2}, [%rd1 + 8]` has a guard, a name, 3 modifiers and 2 operands."""

    text: str
    guard: str | None
    name: str
    modifiers: list[str]
    operands: list[str | list[str]]
    """A vector is the list of its registers, and an address that of its addends."""


class Kernel(NamedTuple):
    parameters: list[str]
    instructions: list[Instruction]
    labels: dict[str, int]
    shared: dict[str, int]
    """The size in bytes of each array in shared memory."""
    threads: int


def parse(ptx, dynamic_shared=0):
    """`dynamic_shared` is the size of Triton's own shared memory, which a launch asks for."""
    ptx = re.sub(r"//.*|\.loc\s.*", "", ptx)
    signature, body = ptx.partition(".entry")[2].partition(".section")[0].split("{", 1)
    shared, instructions, labels = {"global_smem": dynamic_shared}, [], {}
    # A statement ends in a semicolon and a label in a colon. Braces before either only open or close a scope.
    for label, statement in re.findall(r"[\s{}]*(?:(\$\w+):|([^;]+);)", body):
        if label:
            labels[label] = len(instructions)
        elif array := re.fullmatch(r"\.shared .* \.b8 (\w+)\[(\d+)\]", statement):
            assert array[1] not in shared, "Each declaration would have its own memory."
            shared[array[1]] = int(array[2])
        elif not statement.startswith("."):
            instructions.append(_instruction(" ".join(statement.split())))
    threads = int(re.search(r"\.reqntid (\d+)", signature)[1])
    return Kernel(re.findall(r"\w+_param_\d+", signature), instructions, labels, shared, threads)


def _instruction(text):
    guard, opcode, rest = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", text).groups()
    name, *modifiers = opcode.split(".")
    operands = [
        single or re.split("[,+]", vector or address)
        for vector, address, single in re.findall(r"\{(.*?)\}|\[(.*?)\]|([^,]+)", rest.replace(" ", ""))
    ]
    return Instruction(text, guard, name, modifiers, operands)
