"""The direct solvers against NumPy, including the one that only an accelerator would choose."""

import jax
import numpy as np
import pytest

from jaxdp.linear import banded, dense
from jaxdp.numerics.arrays import largest


def substochastic(pattern, seed):
    rng = np.random.default_rng(seed)
    Q, exits = rng.random(pattern.shape) * pattern, 0.1 * rng.random(len(pattern))
    return Q * ((1 - exits) / Q.sum(1))[:, None], exits, rng.normal(size=len(pattern))


@pytest.mark.parametrize("n", [1, 7, 70, 301, 1100])
def test_dense(n, x64):
    Q, exits, b = substochastic(np.ones((n, n)), n)
    x = jax.jit(lambda Q, exits, b: dense.inverse(Q, exits) @ b)(Q, exits, b)
    np.testing.assert_allclose(x, np.linalg.solve(np.eye(n) - Q, b), atol=1e-12)


@pytest.mark.parametrize("method", [banded.in_sequence, banded.by_halves])
@pytest.mark.parametrize(("n", "m"), [(11, 1), (6, 5)])
def test_banded(method, n, m, x64):
    block = np.arange(n * m) // m
    Q, exits, b = substochastic(np.abs(block[:, None] - block) <= 1, n)
    blocks = np.pad(Q, ((0, 0), (m, m))).reshape(n, m, n + 2, m)
    bands = [blocks[np.arange(n), :, np.arange(n) + shift] for shift in range(3)]
    x = jax.jit(lambda bands, exits, b: method(*bands, exits)(b))(bands, exits.reshape(n, m), b)
    np.testing.assert_allclose(x, np.linalg.solve(np.eye(n * m) - Q, b), atol=1e-12)


@pytest.mark.parametrize("n", [10, 100_000])
def test_a_norm_does_not_hide_nan(n):
    x = np.linspace(-2, 1, n, dtype=np.float32)
    assert jax.jit(largest)(x) == 2
    x[n // 3] = np.nan
    assert np.isnan(jax.jit(largest)(x))
