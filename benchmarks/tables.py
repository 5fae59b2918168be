"""A workload as plain arrays, which is how peers, references and baselines receive it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse


class Tables(NamedTuple):
    """One problem, or a batch with a leading axis on `gamma`, on `policy`, or on `prob` and `R`."""

    next_state: Any
    """`[S, A, K]`, or None for a dense model."""
    prob: Any
    """`[S, A, K]`, or `[S, A, S]`."""
    R: Any
    gamma: Any
    policy: Any
    """`[S, A]` to evaluate, or None to optimise."""

    @property
    def axes(self) -> "Tables":
        """0 for the fields that vary over the batch, and None for the others."""
        ranks = (3, 3, 2, 0, 2)
        return Tables(*(0 if np.ndim(x) > rank else None for x, rank in zip(self, ranks, strict=True)))

    def members(self) -> Iterator["Tables"]:
        fields = list(zip(self, self.axes, strict=True))
        for i in range(max(1 if axis is None else len(x) for x, axis in fields)):
            yield Tables(*(x if axis is None else x[i] for x, axis in fields))

    def matrix(self) -> scipy.sparse.csr_matrix:
        """One sparse model's transitions, `[S * A, S]`."""
        S, A, K = self.prob.shape
        parts = self.prob.ravel(), self.next_state.ravel(), np.arange(0, S * A * K + 1, K)
        matrix = scipy.sparse.csr_matrix(parts, shape=(S * A, S), copy=True)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return matrix

    def evaluate_by_lu(self) -> np.ndarray:
        """The value of one dense problem's `policy`."""
        system = (-self.gamma * self.policy[:, None] @ self.prob)[:, 0]
        system.flat[:: len(system) + 1] += 1
        return np.linalg.solve(system, (self.policy * self.R).sum(1))
