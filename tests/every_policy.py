"""What each deterministic policy of a small model earns, in NumPy. The best of them is each criterion's optimum."""

import itertools

import numpy as np

from tests.models import A, S, padded


def tangled(seed):
    """A model of a few hundred policies, full of ties, free cycles, pits and separate classes."""
    rng = np.random.default_rng(seed)
    pays = [[0, 0, -1], [0, 0, 0, -1, -2], [0, 0, -1, -3, -3, 1], [-1, -2], [0]][seed % 5]
    splits = [[1], [1], [0.5, 0.5], [0.5, 0.25, 0.25], [0.1, 0.9], [1 / 3] * 3]
    ends = rng.integers(3)

    def action(reach):
        prob = splits[rng.integers(len(splits))][: len(reach)]
        outcomes = dict(zip(rng.permutation(reach), np.divide(prob, sum(prob)), strict=False))
        return (rng.integers(-2, 5) if min(outcomes) >= S - ends else rng.choice(pays)), outcomes

    # A state mostly keeps to its own trio, and some never leave it.
    def state(s):
        trio, closed = np.arange(3) + s // 3 * 3, rng.random() < 0.3
        choices = [[s], trio, trio] if closed else [[s], trio, trio, np.arange(S), np.arange(s, S)]
        return [action(choices[rng.integers(len(choices))]) for _ in range(rng.choice([1, 2, 2, 3]))]

    return padded([state(s) for s in range(S - ends)] + [None] * ends)


class Chains:
    """The chains of some policies, by default all. A state in `stop` stays put and pays nothing."""

    def __init__(self, arrays, stop=None, policies=None):
        self.stop = stop = arrays.terminal | (False if stop is None else stop)
        choices = [[0] if ended else np.flatnonzero(row) for row, ended in zip(arrays.mask, stop, strict=True)]
        policies = np.array(list(itertools.product(*choices)) if policies is None else policies) % A
        P, states = np.nan_to_num(arrays.dense().astype(float)), np.arange(S)
        P = np.where(stop[:, None], np.eye(S), P[states, policies])
        self.P, self.r = P / P.sum(-1, keepdims=True), np.where(stop, 0, arrays.R[states, policies].astype(float))
        self.reach = np.linalg.matrix_power(self.P + np.eye(S), S) > 0
        self.recurrent = (self.reach <= self.reach.mT).all(-1)
        self.limit = (self.P + np.eye(S)) / 2
        for _ in range(40):
            self.limit = self.limit @ self.limit
            self.limit /= self.limit.sum(-1, keepdims=True)
        self.gain = self._times(self.limit, self.r)

    @staticmethod
    def _times(matrix, x):
        return (matrix @ x[..., None])[..., 0]

    def can_reach(self, states):
        return self._times(self.reach, np.broadcast_to(states, self.r.shape))

    def chance(self, goal):
        return np.where(self.can_reach(goal), self._times(self.limit, goal * 1.0), 0)

    def sums(self):
        """The total reward, where nothing is paid in the end."""
        return np.linalg.solve(np.eye(S) - self.P + self.limit, self.r[..., None])[..., 0]

    def total(self):
        """With -inf where the policy neither ends nor idles."""
        return np.where(self.can_reach(self.recurrent & (self.r != 0)), -np.inf, self.sums())

    def until(self, goal):
        return np.where(self.can_reach(self.recurrent & ~goal), -np.inf, self.sums())

    def gaining(self):
        return (self.recurrent & (self.gain > 1e-9)).any(0)

    def cancelling(self):
        return (self.recurrent & (self.r != 0) & (np.abs(self.gain) <= 1e-9)).any(0)
