"""An independent solver in rational arithmetic, for small dense models. It shares no code with jaxdp."""

import copy
from fractions import Fraction

import numpy as np

DEAD = -np.inf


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


def _gap(a, b):
    """a - b, where either may be -inf."""
    return 0 if a == b else Fraction(a) - Fraction(b) if DEAD not in (a, b) else a - b


def distance(values, exact):
    return max(abs(_gap(float(v), x)) for v, x in zip(np.asarray(values), exact, strict=True))


def loss(best, earned):
    return max(map(_gap, best, earned))


class Exact:
    """The model that the stored arrays define, with each row divided by its sum."""

    def __init__(self, P, R, mask, terminal, gamma):
        self.S, self.gamma, self.terminal = len(P), Fraction(float(gamma)), terminal
        self.rows = [{} for _ in P]
        for s, a in np.argwhere(mask & ~terminal[:, None]):
            row = [Fraction(float(p)) for p in P[s, a]]
            self.rows[s][a] = ([p / sum(row) for p in row], Fraction(float(R[s, a])))

    def evaluate(self, policy):
        """A policy's values, or None if one is unbounded or undefined, or none is finite. An action of None stops."""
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
        dead = np.zeros(S, bool)
        if self.gamma == 1:
            reach = np.linalg.matrix_power(np.eye(S) + np.array([[p > 0 for p in row] for row in P]), S) > 0
            recurrent = (reach <= reach.T).all(1)
            for s in np.flatnonzero(recurrent & (reach.argmax(1) == np.arange(S))):
                if any(r[t] for t in np.flatnonzero(reach[s])):
                    # What a round trip from s earns has the sign of the gain.
                    trip = [[(i == j) - P[i][j] * bool(j != s and reach[s, i]) for j in range(S)] for i in range(S)]
                    if _solve(trip, r)[s] >= 0:
                        return None
                    dead |= reach[:, s]
            if dead.any() and (dead | self.terminal).all():
                return None
            P = [[Fraction(0)] * S if stays else row for stays, row in zip(recurrent, P, strict=True)]
        values = _solve([[(i == j) - self.gamma * P[i][j] for j in range(S)] for i in range(S)], r)
        return [DEAD if lost else v for lost, v in zip(dead, values, strict=True)]

    def _within(self, states, bonus=0):
        """The model of the pairs that keep to these states."""
        model = copy.copy(self)
        model.rows = [
            {a: (row, r + bonus) for a, (row, r) in actions.items() if {s, *np.flatnonzero(row)} <= states}
            for s, actions in enumerate(self.rows)
        ]
        return model

    def _ending_policy(self):
        """An action for each state that is sure to end or to idle, with None for stopping."""
        resting, hopeful = set(range(self.S)), set(range(self.S))
        for _ in range(self.S):
            rows = self._within(resting).rows
            resting = {s for s in resting if self.terminal[s] or any(not r for _, r in rows[s].values())}
        while True:
            policy, rows = dict.fromkeys(resting), self._within(hopeful).rows
            for s in [*range(self.S)] * self.S:
                for a, (row, _) in rows[s].items():
                    if s not in policy and any(row[t] for t in policy):
                        policy[s] = a
            if set(policy) == hopeful:
                return policy
            hopeful = set(policy)

    def optimum(self):
        """The optimal values, or None as for `evaluate`."""
        if self.gamma < 1:
            return self._improved([min(row, default=None) for row in self.rows])
        policy = self._ending_policy()
        dead = set(range(self.S)) - set(policy)
        # With a slight bonus, a trap that does not lose gains.
        if dead and not self._within(dead, Fraction(1, 10**99))._improved([None] * self.S):
            return None
        values = self._within(set(policy))._improved([policy.get(s) for s in range(self.S)])
        if not values or (dead and all(self.terminal[s] for s in policy)):
            return None
        return [DEAD if s in dead else v for s, v in enumerate(values)]

    def _improved(self, policy):
        while v := self.evaluate(policy):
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
