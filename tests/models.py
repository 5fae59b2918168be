"""Models for the tests, as plain arrays that can become any kind.

Small models all get one shape and structure, so that one compiled program serves hundreds of cases.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp

S, A, K = 9, 4, 3
KINDS = ["dense", "sparse", "event", "operator"]


class Arrays(NamedTuple):
    next_state: np.ndarray
    prob: np.ndarray
    R: np.ndarray
    mask: np.ndarray
    terminal: np.ndarray

    def dense(self):
        P = np.zeros((*self.R.shape, len(self.R)), self.prob.dtype)
        np.add.at(P, (*np.indices(self.prob.shape)[:2], self.next_state), self.prob)
        return P

    def astype(self, dtype):
        return self._replace(prob=self.prob.astype(dtype), R=self.R.astype(dtype))


def _step(params, s, a, e):
    next_state, prob = params
    return next_state[s, a, e], prob[s, a, e], 0.0


def _grid_step(params, state, action, event):
    next_state, prob, reward = _step(params, state["s"], action["a"], event["e"])
    return {"s": next_state}, prob, reward


def _expect(params, v):
    next_state, prob = params
    return (prob * v[next_state]).sum(-1)


def build(kind, arrays, **keywords):
    """The model as one kind. The arrays may be traced."""
    next_state, prob, R, mask, terminal = arrays
    keywords |= {"mask": mask, "terminal": terminal}
    n, n_actions, n_events = prob.shape
    if kind == "dense":
        where = (*np.indices(prob.shape)[:2], next_state)
        return jaxdp.MDP(jnp.zeros((n, n_actions, n), prob.dtype).at[where].add(prob), R, **keywords)
    if kind == "sparse":
        return jaxdp.SparseMDP(next_state, prob, R, **keywords)
    if kind == "event":
        sizes = {"n_states": n, "n_actions": n_actions, "n_events": n_events}
        return jaxdp.EventMDP(_step, (next_state, prob), R=R, **sizes, **keywords)
    if kind == "grid":
        spaces = {"states": jaxdp.Space(s=n), "actions": jaxdp.Space(a=n_actions), "events": jaxdp.Space(e=n_events)}
        return jaxdp.GridMDP(_grid_step, (next_state, prob), R=R, **spaces, **keywords)
    return jaxdp.OperatorMDP(_expect, (next_state, prob), R, **keywords)


def padded(states, shape=(S, A, K)):
    """A model from a list of states, each None if terminal or a list of (reward, {next state: probability}).

    Spare states copy state 0, and spare actions are unavailable and full of NaN.
    """
    arrays = Arrays(
        np.zeros(shape, np.int32),
        np.full(shape, np.nan),
        np.full(shape[:2], np.nan),
        np.zeros(shape[:2], bool),
        np.zeros(shape[0], bool),
    )
    for s in range(shape[0]):
        actions = states[s if s < len(states) else 0]
        arrays.terminal[s] = actions is None
        for a, (reward, outcomes) in enumerate(actions or []):
            arrays.mask[s, a], arrays.R[s, a], arrays.prob[s, a] = True, reward, 0
            arrays.next_state[s, a, : len(outcomes)] = list(outcomes)
            arrays.prob[s, a, : len(outcomes)] = list(outcomes.values())
    return arrays


def awkward(seed):
    """A random model with ties, cycles, separate classes, masks and rewards of any size."""
    rng = np.random.default_rng(seed)
    split = rng.choice([S, S, 4])
    lowest = np.where(np.arange(S) < split, 0, split)
    size = np.where(np.arange(S) < split, split, S - split)
    offsets = np.argsort(rng.random((S, A, S)) + (np.arange(S) >= size[:, None, None]), -1)[..., :K]
    next_state = (lowest[:, None, None] + offsets).astype(np.int32)
    if tied := rng.random() < 0.5:  # Dyadic numbers make ties exact.
        prob = np.array([[1, 0, 0], [1, 0, 0], [0.5, 0.5, 0], [0.5, 0.25, 0.25]])[rng.integers(4, size=(S, A))]
        R = rng.choice([[-1, 0, 0, 0], [-1, -1, -2, 0], [-2, -1, 0, 1], [0, 0, 0, 0]][rng.integers(4)], (S, A)) * 1.0
    else:
        prob = rng.dirichlet(np.full(K, rng.choice([0.3, 3])), (S, A)) * (rng.random((S, A, K)) < 0.7)
        prob[..., 0] += 0.05
        prob /= prob.sum(-1, keepdims=True)
        R = rng.normal(rng.choice([-2, 0, 50]), 1, (S, A))
    terminal = rng.random(S) < rng.choice([0, 0.2, 0.3])
    exits = (terminal[next_state] & (prob == 1)).any(-1)
    R = np.where(exits & tied, rng.integers(-2, 4, (S, A)), R) * 2.0 ** rng.integers(-30, 31)
    mask = rng.random((S, A)) < 0.65
    mask[np.arange(S), rng.integers(A, size=S)] = True
    ignored = ~mask | terminal[:, None]
    return Arrays(next_state, np.where(ignored[..., None], np.nan, prob), np.where(ignored, np.nan, R), mask, terminal)


def random_policy(arrays, seed):
    rng = np.random.default_rng(seed)
    weights = rng.random(arrays.mask.shape) * arrays.mask
    weights *= (weights == weights.max(1, keepdims=True)) | (rng.random(weights.shape) < 0.4)
    return (weights / np.maximum(weights.sum(1, keepdims=True), 1e-30)).astype(arrays.R.dtype)


def unchecked(kind, arrays):
    """The model built from traced arrays, so with no check."""
    return _builders[kind](arrays)


_builders = {kind: jax.jit(lambda arrays, kind=kind: build(kind, arrays)) for kind in KINDS}


def by_default(cases, *chosen):
    """Parameters of which only the chosen ones run without `--full`."""
    return [pytest.param(case, marks=[] if case in chosen else [pytest.mark.full]) for case in cases]


def dtype_by_default(name):
    """Marks a test that takes `dtype`, so that only this one runs without `--full`."""
    return pytest.mark.parametrize("dtype", by_default(["float32", "float64"], name), indirect=True)
