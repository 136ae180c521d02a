"""The scores of simple rules for guessing a class, from which tasks state their baselines and shortcuts."""

import numpy as np


def guess_by_cue(cues: np.ndarray | int, answers: np.ndarray) -> dict[str, float]:
    """The `loss` and `accuracy` of the best table from a cue to the answer, on a sample of both.

    Cues and answers are integers from 0. The table is fitted to the sample, which must be far larger than it.
    """
    cues = np.broadcast_to(cues, answers.shape)
    counts = np.zeros((int(cues.max()) + 1, int(answers.max()) + 1))
    np.add.at(counts, (cues, answers), 1)
    return {
        "loss": float(np.log(counts.sum(1)[cues] / counts[cues, answers]).mean()),
        "accuracy": float(counts.max(1).sum() / answers.size),
    }


def guess_by_counts(items: int, symbols: int) -> dict[str, float]:
    """The `loss` and `accuracy` of recalling `items` uniform symbols from how often each one occurs."""
    samples = max(1, 2**18 // max(items, symbols))
    shares = np.random.default_rng(0).multinomial(items, np.full(symbols, 1 / symbols), samples) / items
    return {
        "loss": float(-(shares * np.log(shares.clip(1 / items))).sum(1).mean()),
        "accuracy": float(shares.max(1).mean()),
    }
