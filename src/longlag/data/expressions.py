"""Random ListOps expressions. Most trees are rejected for their length, so the loop is compiled."""

import numpy as np
from numba import njit

MIN, MAX, MEDIAN, SUM, CLOSE = range(10, 15)


@njit(cache=True)
def draw_expressions(
    stream: np.uint64, count: int, above: int, below: int, depth: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tokens, `[count, below]`, lengths strictly between `above` and `below`, and values.

    A node above level `depth` is an operator with probability 1/4, and then has 2 to 10 arguments.
    """
    tokens, lengths = np.zeros((count, below), np.uint8), np.zeros(count, np.int64)
    values, waiting = np.zeros(count, np.int64), np.zeros(depth + 1, np.int64)
    for i in range(count):
        row, size, promised = tokens[i], 0, 0
        while not above < promised < below:
            # Counting the tokens that are still owed gives up early on a tree that will be too long.
            size, level, promised = 0, 0, 1
            while promised < below and size < promised:
                stream += np.uint64(0x9E3779B97F4A7C15)
                bits = _mix(stream)
                waiting[level] -= 1
                # A lone digit would be rejected, so the root is always an operator.
                if level == 0 or (level < depth - 1 and bits & 3 == 0):
                    row[size] = MIN + (bits >> 2 & 3)
                    level += 1
                    waiting[level] = 2 + ((bits >> 31) * 9 >> 32)
                    promised += waiting[level] + 1
                else:
                    row[size] = (bits >> 31) * 10 >> 32
                size += 1
                while level and not waiting[level]:
                    row[size] = CLOSE
                    size, level = size + 1, level - 1
        row[size:] = 0
        lengths[i], values[i] = size, _evaluate(row[:size], depth)
    return tokens, lengths, values


@njit(cache=True, inline="always")
def _mix(z: np.uint64) -> np.int64:
    """63 random bits from a counter, by SplitMix64. NumPy's generators cost several times as much a draw."""
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.int64((z ^ z >> np.uint64(31)) >> np.uint64(1))


@njit(cache=True)
def _evaluate(tokens: np.ndarray, depth: int) -> int:
    operators, counts = np.zeros(depth + 1, np.int64), np.zeros((depth + 1, 10), np.int64)
    level = value = 0
    for token in tokens:
        if MIN <= token < CLOSE:
            level += 1
            operators[level] = token
            continue
        value = token
        if token == CLOSE:
            size = total = 0
            for digit in range(10):
                size += counts[level, digit]
                total += digit * counts[level, digit]
            operator = operators[level]
            # The minimum, maximum and median are each the mean of the arguments at two ranks.
            first = 0 if operator == MIN else size - 1 if operator == MAX else (size - 1) // 2
            second = size // 2 if operator == MEDIAN else first
            seen = both = 0
            for digit in range(10):
                seen += counts[level, digit]
                both += (seen <= first) + (seen <= second)
                counts[level, digit] = 0
            value = total % 10 if operator == SUM else both // 2
            level -= 1
        counts[level, value] += 1
    return value
