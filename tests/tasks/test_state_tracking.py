"""Group words, arithmetic, cycles and MAD's recall, each solved by a plain program from its inputs alone."""

import itertools
import math
import re
from collections import Counter

import numpy as np
import pytest
import torch
from sympy.combinatorics import AlternatingGroup, Permutation, SymmetricGroup
from tasks.test_solvers import samples
from tasks.test_task_contract import measured, perfect

from longlag import LonglagError, make_task


@pytest.mark.parametrize(
    ("name", "group"),
    [
        ("S3", SymmetricGroup(3)),
        ("S4", SymmetricGroup(4)),
        ("A5", AlternatingGroup(5)),
        ("s5", SymmetricGroup(5)),
    ],
)
def test_products_of_permutations(name, group):
    elements, seen = sorted(group.elements, key=lambda p: p.array_form), set()
    for (start, *word), targets, _ in samples("group_words", 2, group=name, length=21):
        assert start == len(elements)
        # SymPy's p * q applies p first.
        products = itertools.accumulate((elements[i] for i in word), lambda p, q: q * p)
        assert [elements[i] for i in targets] == list(products)
        seen.update(word)
    assert seen == set(range(len(elements)))


def test_sums_modulo_60_and_words_of_swaps():
    for word, targets, _ in samples("group_words", 1, group="Z60", length=37, start_token=False):
        assert targets == [total % 60 for total in itertools.accumulate(word)]
    elements = list(itertools.permutations(range(5)))
    seen = {i for (_, *word), _, _ in samples("group_words", 1, group="S5", swaps=True) for i in word}
    assert Counter(len(Permutation(elements[i]).support()) for i in seen) == {0: 1, 2: 10}


@pytest.mark.parametrize("group", ["S7", "A2", "Z1", "D4", ""])
def test_unknown_groups(group):
    with pytest.raises(LonglagError, match=r"task\.group must be"):
        make_task("group_words", group=group)


def test_a_word_is_scored_by_step_at_its_end_and_as_a_whole():
    task = make_task("group_words", length=10, batch_size=4)
    batch = task.batch("val", 0, 0)
    outputs = perfect(task, batch)
    outputs[0, 3] *= -1
    outputs[1, -1] *= -1
    outputs[2, 0] *= -1  # the start token has no target
    scores = measured(task, outputs, batch)
    assert [scores[name] for name in task.score_names] == pytest.approx([38 / 40, 3 / 4, 2 / 4])


@pytest.mark.parametrize("swaps", [False, True])
def test_group_baselines_are_the_best_tables_of_what_they_know(swaps):
    task = make_task("group_words", group="S3", swaps=swaps, length=4, start_token=False, batch_size=20_000)
    batch = task.batch("test", 0, 0)
    signs = torch.tensor([Permutation(p).parity() for p in itertools.permutations(range(3))])[batch.targets]
    for cue, stated in ((0, task.baseline_metrics()), (signs, task.shortcut().scores)):
        cues = (batch.inputs + 6 * torch.arange(4) + 24 * cue).flatten()
        table = torch.zeros(48, 6).index_put((cues, batch.targets.flatten()), torch.ones(()), accumulate=True)
        scores = measured(task, table[cues].view(-1, 4, 6).log(), batch)
        assert {"loss": task.baseline(), **stated} == pytest.approx(
            {name: scores[name] for name in ("loss", *stated)}, abs=0.015
        )


def test_cycle_navigation():
    for moves, [target], _ in samples("cycle_navigation", length=13):
        place = 0
        for move in moves:
            place = {0: [4, 0, 1, 2, 3], 1: [0, 1, 2, 3, 4], 2: [1, 2, 3, 4, 0]}[move][place]
        assert target == place
    assert make_task("cycle_navigation", length=2).baseline() == pytest.approx(math.log(3))


@pytest.mark.parametrize("brackets", [False, True])
@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 12, 61])
def test_modular_arithmetic(brackets, length):
    splits, seen = Counter(), set()
    for tokens, [target], _ in samples("modular_arithmetic", 16, brackets=brackets, length=length):
        text = "".join("01234+-*()"[token] for token in tokens)
        assert target == eval(text) % 5
        assert len(text) == (length if brackets or length % 2 else length - 1)
        seen.update(text)
        if not brackets:
            assert re.fullmatch(r"\d([-+*]\d)*", text)
        elif length > 4:
            depths = itertools.accumulate((c == "(") - (c == ")") for c in text)
            splits[next(t for t, depth in enumerate(depths) if depth == 1 and text[t] in "01234)")] += 1
    assert length < 12 or len(seen) == (10 if brackets else 8)
    if brackets and length == 12:
        assert [splits[left] / 512 for left in range(1, 9)] == pytest.approx([1 / 8] * 8, abs=0.05)


def recall_rows(name, split="test", **options):
    task = make_task(name, batch_size=300, **options)
    batch = task.batch(split, 1, 0)
    assert torch.equal(batch.inputs[:, 1:], batch.targets[:, :-1])
    for inputs, targets, mask in zip(
        batch.inputs.tolist(), batch.targets.tolist(), batch.mask.tolist(), strict=True
    ):
        yield [inputs[0], *targets], [False, *mask]


@pytest.mark.parametrize(("length", "noise"), [(128, 0.2), (4, 0.8), (21, 0.0)])
def test_noisy_recall(length, noise):
    noisy, right = [], []
    for tokens, asked in recall_rows("noisy_recall", length=length, noise=noise):
        assert len(tokens) == length + length % 2
        memory, expected = {}, []
        for t, (key, value) in enumerate(zip(tokens[::2], tokens[1::2], strict=True)):
            noisy.append(key >= 16)
            expected += [False, key in memory]
            if key in memory:
                right.append(value == max(range(8, 16), key=tokens[: 2 * t].count))
            if key >= 16:
                assert 16 <= value < 32
            else:
                assert key < 8 <= value < 16
                assert memory.setdefault(key, value) == value
        assert asked == expected
        assert asked[-1]
    if length == 128:
        assert np.mean(noisy) == pytest.approx(0.2, abs=0.015)
        assert make_task("noisy_recall").shortcut().scores["accuracy"] == pytest.approx(
            np.mean(right), abs=0.02
        )


@pytest.mark.parametrize("length", [13, 128])
@pytest.mark.parametrize("split", ["train", "test"])
def test_fuzzy_recall(length, split):
    sizes = set()
    for tokens, asked in recall_rows("fuzzy_recall", split, length=length, train_on_all=False):
        assert len(tokens) == length + 1
        kinds = itertools.groupby(tokens, lambda token: (token >= 7) + (token == 15))
        padding, *runs = (tuple(run) for _, run in kinds)
        assert set(padding) == {15}
        assert len(padding) <= 7
        memory, expected = {}, [False] * len(padding)
        for key, value in zip(runs[::2], runs[1::2], strict=True):
            assert max(key) < 7 <= min(value) <= max(value) < 15
            assert len({*key, *value}) == len(key + value)
            expected += [False] * len(key) + [key in memory] * len(value)
            assert memory.setdefault(key, value) == value
            sizes.add((len(key), len(value)))
        assert asked == expected
        assert asked[-1]
    assert sizes == set(itertools.product([1, 2, 3] if split == "train" else [3], [1, 2, 3]))


@pytest.mark.parametrize("name", ["noisy_recall", "fuzzy_recall"])
def test_recall_trains_on_every_next_token(name):
    assert all(all(asked[1:]) for _, asked in recall_rows(name, "train"))
