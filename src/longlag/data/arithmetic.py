"""Random expressions of modular arithmetic, from uniform `draws`, `[count, length]`, with one for each token.

Both functions give the tokens and the values. The loops go token by token, so they are compiled.
"""

import numpy as np
from numba import njit

PLUS, MINUS, TIMES, OPEN, CLOSE = range(5)
"""Each one's token is this plus the modulus."""


@njit(cache=True)
def draw_flat(draws: np.ndarray, modulus: int, operators: int) -> tuple[np.ndarray, np.ndarray]:
    """Digits with one of the first `operators` between them. The length must be odd."""
    tokens, values = (draws * modulus).astype(np.int64), np.zeros(len(draws), np.int64)
    for i, row in enumerate(tokens):
        total, term = 0, row[0]
        for at in range(1, len(row), 2):
            operator, digit = int(draws[i, at] * operators), row[at + 1]
            row[at] = modulus + operator
            if operator == TIMES:
                term = term * digit % modulus
            else:
                total, term = total + term, digit if operator == PLUS else -digit
        values[i] = (total + term) % modulus
    return tokens, values


@njit(cache=True)
def draw_bracketed(draws: np.ndarray, modulus: int, operators: int) -> tuple[np.ndarray, np.ndarray]:
    """Expressions in which every operation has its own brackets."""
    tokens, values = np.zeros(draws.shape, np.int64), np.zeros(len(draws), np.int64)
    for i, row in enumerate(tokens):
        values[i] = _fill(row, draws[i], modulus, operators)
    return tokens, values


@njit(cache=True)
def _fill(row: np.ndarray, draws: np.ndarray, modulus: int, operators: int) -> int:
    """Write one expression and give its value. Numba cannot cache a recursion, so this keeps a list."""
    spans = [(0, len(row))]
    value = np.zeros(len(row), np.int64)  # of the expression that starts at each token
    operations = []
    while spans:
        start, stop = spans.pop()
        size = stop - start
        if size > 2:
            row[start], row[stop - 1] = modulus + OPEN, modulus + CLOSE
        if size > 4:
            middle = start + 2 + int(draws[start] * (size - 4))
            row[middle] = modulus + int(draws[middle] * operators)
            operations.append((start, middle))
            spans.append((start + 1, middle))
            spans.append((middle + 1, stop - 1))
            continue
        at = stop - 1 - (size > 2)
        row[at] = value[start] = int(draws[at] * modulus)
        if size % 2 == 0:
            row[at - 1], value[start] = modulus + MINUS, -row[at] % modulus
    for start, middle in operations[::-1]:
        a, b, operator = value[start + 1], value[middle + 1], row[middle] - modulus
        value[start] = (a + b if operator == PLUS else a - b if operator == MINUS else a * b) % modulus
    return value[0]
