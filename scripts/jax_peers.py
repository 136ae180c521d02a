"""The benchmark's three cells under jax.lax.scan, time-first and with the input's product hoisted."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import sigmoid


def _lstm(x: Any, recurrent: Any, state: Any) -> Any:
    i, f, g, o = jnp.split(x + recurrent, 4, -1)
    c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(c), c


def _gru(x: Any, recurrent: Any, state: Any) -> Any:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = jnp.split(x, 3, -1), jnp.split(recurrent, 3, -1)
    z = sigmoid(x_z + h_z)
    return ((1 - z) * jnp.tanh(x_n + sigmoid(x_r + h_r) * h_n) + z * state[0],)


_CELLS = {"lstm": (_lstm, 4, 2), "gru_torch": (_gru, 3, 1), "rnn": (lambda x, r, _: (jnp.tanh(x + r),), 1, 1)}


def scan_step(name: str, length: int, batch: int, width: int, inputs: int) -> Callable[[], object]:
    """A call that computes the outputs and the weights' gradients."""
    cell, gates, parts = _CELLS[name]
    shapes = [
        (inputs, gates * width),
        (width, gates * width),
        (gates * width,),
        (length, batch, inputs),
        (length, batch, width),
    ]
    *weights, x, d_y = (jax.random.normal(jax.random.key(seed), shape) for seed, shape in enumerate(shapes))
    weights = [weight / (3 * width) ** 0.5 for weight in weights]

    def loss(weights: Any, x: Any, d_y: Any) -> Any:
        def step(state: Any, x_t: Any) -> Any:
            state = cell(x_t, state[0] @ weights[1], state)
            return state, state[0]

        return jnp.vdot(
            jax.lax.scan(step, (jnp.zeros((batch, width)),) * parts, x @ weights[0] + weights[2])[1], d_y
        )

    gradient = jax.jit(jax.value_and_grad(loss))
    return lambda: jax.block_until_ready(gradient(weights, x, d_y))
