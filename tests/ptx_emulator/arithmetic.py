"""The instructions that compute one register from others of the same thread, after NVIDIA's PTX manual."""

import operator

import numpy as np

TYPES = {"pred": np.dtype(bool)} | {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in {"b": "u", "u": "u", "s": "i", "f": "f"}.items()
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
}
# The operands of these have the instruction's type. Approximations are computed exactly.
_PLAIN = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "ex2": np.exp2,
    "lg2": np.log2,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "rcp": np.reciprocal,
    "rem": np.fmod,
    "sqrt": np.sqrt,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def compute(name, modifiers, operands, read):
    """The result, from the source operands and a function that reads one as a given type."""
    kind = modifiers[-1]

    def values(*kinds):
        """The operands, where those beyond `kinds` have the last of them."""
        return [read(operand, kinds[min(k, len(kinds) - 1)]) for k, operand in enumerate(operands)]

    match name:
        case "selp":
            a, b, condition = values(kind, kind, "pred")
            return np.where(condition, a, b)
        case "setp":
            return _compare(modifiers[0], *values(kind))
        case "min" | "max":
            choices = {"min": (np.fmin, np.minimum), "max": (np.fmax, np.maximum)}
            return choices[name]["NaN" in modifiers](*values(kind))
        case "mul" | "mad" | "fma":
            return _multiply(modifiers, operands, read)
        case "shl" | "shr":
            a, count = values(kind, "u32")
            return (np.left_shift if name == "shl" else np.right_shift)(a, count.astype(a.dtype))
        case "bfe":
            a, start, length = values(kind, "u32")
            unused = (8 * a.itemsize - length).astype(a.dtype)
            return a << (unused - start.astype(a.dtype)) >> unused
        case "cvt":
            (a,) = values(kind)
            return _ROUNDINGS.get(modifiers[0], np.asarray)(a).astype(TYPES[modifiers[-2]])
    if name not in _PLAIN:
        raise NotImplementedError(f"The emulator lacks the instruction {name}.")
    return _PLAIN[name](*values(kind))


def _compare(relation, a, b):
    """A final `u`, as in `ltu`, makes a comparison with NaN true."""
    unordered = (a != a) | (b != b)
    if relation in ("nan", "num"):
        return unordered == (relation == "nan")
    return np.where(unordered, relation.endswith("u"), getattr(operator, relation[:2])(a, b))


def _multiply(modifiers, operands, read):
    """The product has twice the bits, so that a sum with it is rounded once."""
    kind = modifiers[-1]
    bits = int(kind[1:])
    wide = f"{kind[0]}{min(64, 2 * bits)}"
    a, b = (read(operand, kind).astype(TYPES[wide]) for operand in operands[:2])
    assert "hi" not in modifiers or bits < 64
    result, kind = a * b >> bits if "hi" in modifiers else a * b, wide if "wide" in modifiers else kind
    if operands[2:]:
        result = result + read(operands[2], kind)
    return result.astype(TYPES[kind])
