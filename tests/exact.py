"""An independent solver in rational arithmetic, for small dense models. It shares no code with jaxdp."""

from fractions import Fraction

import numpy as np


def _solve(matrix, right):
    rows = [[*row, b] for row, b in zip(matrix, right, strict=True)]
    for k in range(len(rows)):
        pivot = next(i for i in range(k, len(rows)) if rows[i][k])
        rows[k], rows[pivot] = rows[pivot], rows[k]
        rows[k] = [x / rows[k][k] for x in rows[k]]
        for i, row in enumerate(rows):
            if i != k and row[k]:
                rows[i] = [x - row[k] * y for x, y in zip(row, rows[k], strict=True)]
    return [row[-1] for row in rows]


def distance(values, exact):
    return max(abs(Fraction(float(v)) - x) for v, x in zip(np.asarray(values), exact, strict=True))


class Exact:
    """The model that the stored arrays define, with each row divided by its sum."""

    def __init__(self, P, R, mask, terminal, gamma):
        self.S, self.gamma, self.terminal = len(P), Fraction(float(gamma)), terminal
        self.rows = [{} for _ in P]
        for s, a in np.argwhere(mask & ~terminal[:, None]):
            row = [Fraction(float(p)) for p in P[s, a]]
            self.rows[s][a] = ([p / sum(row) for p in row], Fraction(float(R[s, a])))

    def evaluate(self, policy):
        """A policy's values, or None if it neither ends nor idles. An action of None stops."""
        S = self.S
        P, r = [[Fraction(0)] * S for _ in range(S)], [Fraction(0)] * S
        for s, choice in enumerate(policy):
            if self.terminal[s] or choice is None:
                continue
            weights = {a: Fraction(float(w)) for a, w in enumerate(choice) if w} if np.ndim(choice) else {choice: 1}
            for a, weight in weights.items():
                row, reward = self.rows[s][a]
                share = Fraction(weight) / sum(weights.values())
                P[s], r[s] = [x + share * p for x, p in zip(P[s], row, strict=True)], r[s] + share * reward
        if self.gamma == 1:
            reach = np.linalg.matrix_power(np.eye(S) + np.array([[p > 0 for p in row] for row in P]), S) > 0
            for s in np.flatnonzero((reach <= reach.T).all(1)):  # The recurrent states.
                if r[s]:
                    return None
                P[s] = [Fraction(0)] * S
        return _solve([[(i == j) - self.gamma * P[i][j] for j in range(S)] for i in range(S)], r)

    def _ending_policy(self):
        resting = {s for s in range(self.S) if self.rows[s] or self.terminal[s]}
        for _ in range(self.S):
            resting = {
                s
                for s in resting
                if self.terminal[s]
                or any(not r and all(t in resting for t, p in enumerate(row) if p) for row, r in self.rows[s].values())
            }
        policy = dict.fromkeys(resting)
        for _ in range(self.S):
            for s in set(range(self.S)) - set(policy):
                for a, (row, _) in self.rows[s].items():
                    if s not in policy and any(row[t] for t in policy):
                        policy[s] = a
        return [policy[s] for s in range(self.S)] if len(policy) == self.S else None

    def optimum(self):
        """The optimal values, or None if they are unbounded or undefined."""
        policy = self._ending_policy() if self.gamma == 1 else [min(row, default=None) for row in self.rows]
        while policy and (v := self.evaluate(policy)):
            better = list(policy)
            for s, actions in enumerate(self.rows):
                q = {
                    a: r + self.gamma * sum(p * x for p, x in zip(row, v, strict=True))
                    for a, (row, r) in actions.items()
                }
                if q and max(q.values()) > v[s]:
                    better[s] = max(q, key=q.get)
            if better == policy:
                return v
            policy = better
        return None
