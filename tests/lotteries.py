"""Risk measures and discounts by pair in plain NumPy, in extended precision. It shares no code with jaxdp."""

from typing import NamedTuple

import numpy as np

WIDE = np.longdouble


def entropic(prob, x, theta):
    """The value of each row, and the weights that are its derivative."""
    if theta == 0:
        return (prob * x).sum(-1), prob
    with np.errstate(divide="ignore"):
        exponents = np.where(prob > 0, -WIDE(theta) * x, -np.inf)
    top = exponents.max(-1, keepdims=True)
    terms = prob * np.exp(exponents - top)
    total, less_one = terms.sum(-1), (prob * np.expm1(exponents - top)).sum(-1)
    log = np.where(total < 0.5, np.log(total), np.log1p(np.maximum(less_one, -0.6)))
    return -(top[..., 0] + log) / theta, terms / total[..., None]


def _lowest(prob, x, mass):
    order = np.argsort(x, -1)
    ordered, weights = np.take_along_axis(prob, order, -1), np.zeros_like(prob)
    np.put_along_axis(weights, order, np.clip(mass - (ordered.cumsum(-1) - ordered), 0, ordered), -1)
    return weights


def cvar(prob, x, alpha):
    weights = _lowest(prob, x, WIDE(alpha)) / alpha
    return (weights * x).sum(-1), weights


def l1_ball(prob, x, radius):
    moved = min(WIDE(radius) / 2, 1)
    worst = np.where(prob > 0, x, np.inf).argmin(-1)[..., None] == np.arange(x.shape[-1])
    weights = _lowest(prob, x, 1 - moved) + moved * worst
    return (weights * x).sum(-1), weights


MEASURES = {"Entropic": entropic, "CVaR": cvar, "L1Ball": l1_ball}
MEAN = "Entropic", 0


class Lotteries(NamedTuple):
    """Outcomes `[S, A, K]`. The rows of pairs that are not `live` are harmless."""

    next_state: np.ndarray
    prob: np.ndarray
    reward: np.ndarray
    live: np.ndarray
    terminal: np.ndarray

    @classmethod
    def of(cls, next_state, prob, R, mask=True, terminal=None):
        prob, R = np.asarray(prob, WIDE), np.asarray(R, WIDE)
        R = np.broadcast_to(R if R.ndim == 3 else R[..., None], prob.shape)
        terminal = np.zeros(len(R), bool) if terminal is None else np.asarray(terminal)
        live = mask & ~terminal[:, None] & (R != -np.inf).all(-1)
        prob = np.where(live[..., None], prob, 1)
        next_state = np.broadcast_to(np.arange(len(R)) if next_state is None else next_state, prob.shape)
        reward = np.where(live[..., None] & (prob > 0), R, 0)
        return cls(next_state, prob / prob.sum(-1, keepdims=True), reward, live, terminal)

    def _measured(self, v, gamma, risk):
        gamma = np.where(self.live, np.asarray(gamma, WIDE), 0)[..., None]
        q, weights = MEASURES[risk[0]](self.prob, self.reward + gamma * v[self.next_state], risk[1])
        return np.where(self.live, q, np.where(self.terminal[:, None], v[:, None], -np.inf)), gamma * weights

    def q(self, v, gamma, risk=MEAN):
        """A terminal state keeps its value in v."""
        return self._measured(np.asarray(v, WIDE), gamma, risk)[0]

    def combined(self, q, policy=None, temperature=None):
        """The values, and the weights of the actions."""
        if temperature is not None:
            gaps = np.exp((q - q.max(1, keepdims=True)) / temperature)
            value = q.max(1) + temperature * np.log(gaps.sum(1))
            return np.where(self.terminal, q[:, 0], value), gaps / gaps.sum(1, keepdims=True)
        policy = q.argmax(1) if policy is None else np.asarray(policy)
        weights = np.eye(q.shape[1], dtype=WIDE)[policy] if policy.ndim == 1 else policy.astype(WIDE)
        weights = np.where(self.terminal[:, None], np.eye(q.shape[1])[0], weights)
        weights /= weights.sum(1, keepdims=True)
        return (weights * np.where(weights > 0, q, 0)).sum(1), weights

    def matrix(self, weights):
        Q = np.zeros((len(weights), len(weights)))
        np.add.at(Q, (np.arange(len(Q))[:, None, None], self.next_state), weights.astype(float))
        return Q

    def solve(self, gamma, risk=MEAN, policy=None, temperature=None, terminal_value=0, sweeps=30):
        """The fixed point, by backups between steps of Newton's method."""
        v = np.where(self.terminal, np.asarray(terminal_value, WIDE), 0)
        for _ in range(200):
            for _ in range(sweeps):
                v = self.combined(self.q(v, gamma, risk), policy, temperature)[0]
            q, slopes = self._measured(v, gamma, risk)
            new, weights = self.combined(q, policy, temperature)
            if np.abs(new - v).max() <= 2e-18 * max(np.abs(v).max(), np.abs(self.reward).max()):
                return new
            system = np.eye(len(v)) - self.matrix(weights[..., None] * slopes)
            v = v + np.linalg.lstsq(system, (new - v).astype(float), rcond=1e-13)[0]
            v = np.where(self.terminal, new, v)
        raise AssertionError("The reference did not settle.")


def error(found, exact):
    return float(np.abs(np.asarray(found) - exact).max())


def induction(steps, gammas, final, risk=MEAN, temperature=None, terminal_value=0):
    """The values `[T + 1, S]` and the action values, for one model and one discount at each step."""
    values, tables = [np.where(steps[-1].terminal, terminal_value, np.asarray(final, WIDE))], []
    for step, gamma in zip(steps[::-1], gammas[::-1], strict=True):
        q = np.where(step.terminal[:, None], np.reshape(terminal_value, (-1, 1)), step.q(values[0], gamma, risk))
        values.insert(0, step.combined(q, None, temperature)[0])
        tables.insert(0, q)
    return np.array(values), np.array(tables)


def visits(steps, gammas, policies, start):
    """Each step's discounted visits."""
    here, each = np.asarray(start, WIDE), []
    for step, gamma, policy in zip(steps, gammas, policies, strict=True):
        each.append(step.live * here[:, None] * step.combined(step.live * 1.0, policy)[1])
        here = step.matrix((each[-1] * np.where(step.live, gamma, 0))[..., None] * step.prob).sum(0)
    return np.array(each, float)
