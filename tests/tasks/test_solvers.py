"""Each generated task is solved from its inputs alone, by a plain program written from its definition."""

import math
import re
import statistics
from collections import Counter

import numpy as np
import pytest

from longlag import make_task


def samples(name, batches=8, split="train", **options):
    """Inputs, targets at the scored steps, and relevant steps of each sequence, as lists."""
    task = make_task(name, **options)
    for step in range(batches):
        batch = task.batch(split, 3, step)
        for b in range(len(batch.inputs)):
            size = batch.inputs.shape[1] if batch.lengths is None else int(batch.lengths[b])
            assert not batch.mask[b, size:].any()
            if batch.mask[b].sum() == 1:
                assert batch.mask[b, size - 1]
            relevant = None if batch.relevant is None else batch.relevant[b].nonzero()[:, 0].tolist()
            yield batch.inputs[b, :size].tolist(), batch.targets[b][batch.mask[b]].tolist(), relevant


@pytest.mark.parametrize(
    ("name", "variant", "answer", "lengths", "firsts", "seconds"),
    [
        ("adding", "arjovsky", lambda a, b: a + b, [41], range(20), range(20, 41)),
        ("adding", "hochreiter", lambda a, b: 0.5 + (a + b) / 4, range(41, 46), range(10), range(1, 19)),
        ("adding", "pascanu", lambda a, b: (a + b) / 2, range(41, 45), range(4), range(4, 21)),
        ("multiplication", "hochreiter", lambda a, b: a * b, range(41, 46), range(10), range(1, 19)),
        ("multiplication", "pascanu", lambda a, b: a * b, range(41, 45), range(4), range(4, 21)),
    ],
)
def test_marked_pairs(name, variant, answer, lengths, firsts, seconds):
    seen, values = [], []
    for steps, [[target]], relevant in samples(name, 40, variant=variant, length=41):
        first, second = marks = [t for t, (_, marker) in enumerate(steps) if marker == 1]
        assert target == pytest.approx(answer(steps[first][0], steps[second][0]), abs=1e-6)
        assert relevant == marks
        if variant == "hochreiter":
            assert steps[-1][1] == -1
            assert steps[0] == [name == "multiplication", 1] if first == 0 else steps[0][1] == -1
        seen.append((len(steps), first, second))
        values.append(steps[-2][0])
    assert [set(column) for column in zip(*seen, strict=True)] == [set(lengths), set(firsts), set(seconds)]
    low = -1 if (name, variant) == ("adding", "hochreiter") else 0
    assert (min(values), max(values)) == pytest.approx((low, 1), abs=0.02)


@pytest.mark.parametrize("length", [1, 37])
def test_copy(length):
    for steps, targets, relevant in samples("copy", length=length):
        assert set(steps[:10]) <= set(range(1, 9))
        assert steps[10:] == [0] * (length - 1) + [9] + [0] * 10
        assert targets == [0] * (length + 10) + steps[:10]
        assert relevant == list(range(10))


@pytest.mark.parametrize(
    ("variant", "windows"),
    [
        ("hochreiter", [(10, 20), (50, 60)]),
        ("hochreiter", [(10, 20), (33, 43), (66, 76)]),
        ("pascanu", [(11, 20), (51, 60)]),
        ("pascanu", [(11, 20), (31, 40), (61, 70)]),
    ],
)
def test_temporal_order(variant, windows):
    """Windows count from 1 and include both ends."""
    positions, lengths = [], set()
    for steps, [target], relevant in samples("temporal_order", variant=variant, symbols=len(windows)):
        text = "".join("abcdXYEB"[symbol] for symbol in steps)
        assert re.fullmatch("E[a-dXY]+B" if variant == "hochreiter" else "[a-dXY]+", text)
        assert target == int(re.sub("[^XY]", "", text).replace("X", "0").replace("Y", "1"), 2)
        assert relevant == [found.start() for found in re.finditer("[XY]", text)]
        positions.append(relevant)
        lengths.add(len(text))
    assert [(min(column) + 1, max(column) + 1) for column in zip(*positions, strict=True)] == windows
    assert lengths == set(range(100, 111 if variant == "hochreiter" else 101))


def test_long_lag():
    extra = []
    for (start, answer, *noise, trigger), [target], relevant in samples(
        "long_lag", 40, length=23, distractors=5
    ):
        assert (start, trigger, target, relevant) == (2, 3, answer, [1])
        assert set(noise) <= set(range(4, 9))
        extra.append(len(noise) - 23)
    assert min(extra) == 0
    assert statistics.mean(extra) == pytest.approx(9, abs=1)


def test_parity():
    lengths = set()
    for bits, [target], _ in samples("parity", 60, length=7, min_length=1, batch_size=5):
        assert target == bits.count(1) % 2
        lengths.add(len(bits))
    assert lengths == set(range(1, 8))


def test_selective_copy():
    places = Counter()
    for steps, targets, relevant in samples("selective_copy", 30, length=13, items=4):
        assert steps[13:] == [15] * 4
        assert targets == [symbol for symbol in steps[:13] if symbol]
        assert relevant == [t for t in range(13) if steps[t]]
        places.update(relevant)
    assert [places[t] / 960 for t in range(13)] == pytest.approx([4 / 13] * 13, abs=0.06)


def test_associative_recall():
    firsts, keys, values = Counter(), set(), set()
    for steps, targets, _ in samples("mqar", 60, length=21, pairs=3, vocabulary=12):
        memory = dict(zip(steps[0:6:2], steps[1:6:2], strict=True))
        queries = [(t, key) for t, key in enumerate(steps[6:]) if key]
        assert len(set(memory.values())) == 3
        assert sorted(key for _, key in queries) == sorted(memory)
        assert targets == [memory[key] for _, key in queries]
        firsts.update(t for t, key in queries if key == steps[0])
        keys |= set(memory)
        values |= set(memory.values())
    assert (keys, values) == (set(range(1, 6)), set(range(6, 12)))
    weights = np.arange(1, 8) ** -0.99
    assert [firsts[t] / 1920 for t in range(0, 14, 2)] == pytest.approx(weights / weights.sum(), abs=0.035)


def evaluate(tokens, depth=1):
    """The value and depth of the expression that `tokens` begins with."""
    token = next(tokens)
    if token < 10 or token == 14:
        return token, depth
    values, depths = zip(*iter(lambda: evaluate(tokens, depth + 1), (14, depth + 1)), strict=True)
    assert 2 <= len(values) <= 10
    operator = [min, max, lambda v: math.floor(statistics.median(v)), lambda v: sum(v) % 10][token - 10]
    return operator(values), max(depths)


@pytest.mark.parametrize(("options", "low", "high"), [({}, 500, 2000), ({"length": 30}, 7, 30)])
def test_listops(options, low, high):
    counts, depths = Counter(), []
    for steps, [target], _ in samples("listops", 2, **options):
        tokens = iter(steps)
        value, depth = evaluate(tokens)
        assert (value, list(tokens)) == (target, [])
        assert low < len(steps) < high
        counts.update(steps)
        depths.append(depth)
    if not options:
        assert max(depths) == 10
        assert max(counts[d] for d in range(10)) < 1.15 * min(counts[d] for d in range(10))
        assert max(counts[o] for o in range(10, 14)) < 1.15 * min(counts[o] for o in range(10, 14))


GRAPH = {
    1: {"T": 2, "P": 3},
    2: {"S": 2, "X": 4},
    3: {"T": 3, "V": 5},
    4: {"X": 3, "S": 6},
    5: {"P": 4, "V": 6},
}


def legal_after(prefix, length):
    if len(prefix) < 3:
        return {"T", "P"} if len(prefix) == 1 else {"B"}
    state, rest = 1, prefix[3:]
    while rest and state != 6:
        state, rest = GRAPH[state][rest[0]], rest[1:]
    if state == 6:
        return {f"E{prefix[1]}E"[len(rest)]}
    return {symbol for symbol, to in GRAPH[state].items() if to != 6 or len(f"{prefix}{symbol}EkE") >= length}


@pytest.mark.parametrize("length", [9, 30])
def test_reber(length):
    found = {}
    for split, batches in (("train", 20), ("val", 4), ("test", 2)):
        found[split] = []
        for steps, targets, _ in samples("reber", batches, split, length=length, strings=64):
            text = "".join("BTPSXVE"[symbol] for symbol in [*steps, targets[-1][0]])
            assert re.fullmatch("B([TP])B.*E\\1E", text)
            for t, pair in enumerate(targets, 1):
                assert "BTPSXVE"[pair[0]] == text[t]
                assert {"BTPSXVE"[symbol] for symbol in pair} == legal_after(text[:t], length)
            found[split].append(text)
    assert min(map(len, found["train"])) == length
    assert set(found["train"]) <= set(found["val"][64:])
    assert not set(found["val"][64:]) & {*found["test"], *found["val"][:64]}
