"""A band that is stale or wrong costs time, and nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp.models import probing
from tests.models import Arrays, build, by_default

N = 600
AGES = np.arange(N)
STAY = np.zeros(N, int)


def ageing(q, xp=np):
    """Each state ages by one, or returns to state 0 with chance q."""
    next_state = np.stack([np.minimum(AGES + 1, N - 1), STAY], -1)[:, None].astype(np.int32)
    prob = xp.broadcast_to(xp.asarray([1 - q, q], "float32"), (N, 1, 2))
    return Arrays(next_state, prob, np.float32(AGES < N - 1)[:, None], None, None)


def with_chance(base, q):
    arrays = ageing(q, jnp)
    return base.replace(prob=arrays.prob) if hasattr(base, "prob") else base.replace(params=arrays[:2])


@pytest.mark.parametrize("kind", by_default(["sparse", "operator", "event"], "sparse"))
def test_a_band_from_other_probabilities(kind):
    base = build(kind, ageing(0.0), **({"bandwidth": 1} if kind == "operator" else {}))
    assert base._band.width == 1
    chances = np.float32([0.01, 0.1])
    shares = jax.vmap(lambda q: jaxdp.stationary_distribution(with_chance(base, q), STAY))(chances)
    for found, q in zip(shares, chances.astype(float), strict=True):
        assert np.abs(found - (1 - q) ** AGES * np.where(AGES < N - 1, q, 1)).sum() < 1e-4


@pytest.mark.full
def test_a_stale_band_at_a_discount_of_1():
    """The episode ends in state 0, so each step ends it with chance q."""
    base = build("sparse", ageing(0.0)._replace(R=np.ones((N, 1), np.float32), terminal=AGES == 0))
    values = jax.vmap(lambda q: jaxdp.evaluate(with_chance(base, q), STAY, 1).value)(np.float32([0.01, 0.1]))
    np.testing.assert_allclose(values[:, 1:], np.outer([100, 10], np.ones(N - 1)), rtol=1e-5)


@pytest.mark.full
def test_a_ring_with_a_wrong_bandwidth():
    ring = jaxdp.OperatorMDP(lambda _, v: jnp.roll(v, -1)[:, None], (), np.zeros((N, 1)), bandwidth=1)
    np.testing.assert_allclose(jaxdp.stationary_distribution(ring, STAY), 1 / N, rtol=1e-4)


@pytest.mark.full
def test_a_wrong_band_skips_no_check():
    """Two halves that barely meet, one of them by a long jump. A residual cannot tell their shares."""
    half, s = N // 2, AGES[:, None]
    next_state = np.c_[s // half * half + (s + np.array([1, 7])) % half, (s + half) % N][:, None].astype(np.int32)
    cross = np.where(AGES < half, 1e-9, 3e-9)[:, None]
    prob = np.float32(np.c_[np.full((N, 2), 0.5), cross][:, None])
    arrays = Arrays(next_state, prob, np.zeros((N, 1), np.float32), None, None)
    shares = jax.jit(lambda arrays: jaxdp.stationary_distribution(build("sparse", arrays, bandwidth=8), STAY))(arrays)
    assert np.isnan(shares).all() or shares[:half].sum() == pytest.approx(0.75, abs=1e-3)


def test_products_find_every_long_move():
    rng = np.random.default_rng(0)
    next_state = np.clip(AGES + rng.choice([-1, 1], N) * rng.geometric(rng.choice([0.5, 0.01], N)), 0, N - 1)
    prob = np.broadcast_to(np.float32([1, 1e-30]), (N, 1, 2))
    mdp = build("operator", Arrays(np.c_[AGES, next_state][:, None], prob, np.zeros((N, 1)), None, None))
    found = jax.jit(probing.moves_far)(mdp, AGES)
    np.testing.assert_array_equal(found[:, 0], np.abs(next_state - AGES) > 1)
