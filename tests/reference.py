"""Textbook float64 NumPy solvers for dense models with no terminal state. -inf marks an unavailable action."""

import numpy as np
from scipy.special import logsumexp, softmax, xlogy


def chain(P, policy):
    return np.einsum("sa,sat->st", policy, P)


def evaluate(P, R, policy, gamma):
    reward = (policy * np.where(policy > 0, R, 0)).sum(1)
    return np.linalg.solve(np.eye(len(P)) - gamma * chain(P, policy), reward)


def best_policy(P, R, gamma):
    eye, actions = np.eye(R.shape[1]), R.argmax(1)
    while True:
        q = R + gamma * P @ evaluate(P, R, eye[actions], gamma)
        better = q.max(1) > q[np.arange(len(q)), actions] + 1e-13 * np.abs(q.max(1))
        if not better.any():
            return eye[actions]
        actions = np.where(better, q.argmax(1), actions)


def optimum(P, R, gamma):
    return evaluate(P, R, best_policy(P, R, gamma), gamma)


def soft(P, R, gamma, temperature):
    """The soft values and the log of the soft policy."""
    v = np.zeros(len(P))
    for _ in range(40):
        policy = softmax((R + gamma * P @ (v - v.mean())) / temperature, axis=1)
        entropy = -xlogy(policy, policy).sum(1, keepdims=True)
        v = evaluate(P, R + temperature * entropy, policy, gamma)
    scores = (R + gamma * P @ (v - v.mean())) / temperature
    return v, scores - logsumexp(scores, axis=1, keepdims=True)


def occupancy(P, policy, gamma, start):
    return np.linalg.solve(np.eye(len(P)) - gamma * chain(P, policy).T, start)[:, None] * policy


def limit(M):
    """The Cesaro limit of a transition matrix, by squaring a lazy version of it."""
    M = (M + np.eye(len(M))) / 2
    for _ in range(60):
        M = M @ M
        M /= M.sum(1, keepdims=True)
    return M


def gain_and_bias(P, R):
    policy = best_policy(P, R, 1 - 1e-7)
    M, reward = chain(P, policy), (policy * np.where(policy > 0, R, 0)).sum(1)
    gain = limit(M) @ reward
    bias = np.linalg.solve(np.eye(len(M)) - M + limit(M), reward - gain)
    return gain, bias - bias[0]


def induction(P, rewards, gamma, final, temperature=None):
    values = [final]
    for R in rewards[::-1]:
        q = R + gamma * P @ values[0]
        values.insert(0, q.max(1) if temperature is None else temperature * logsumexp(q / temperature, axis=1))
    return np.array(values)


def derivative(f, x, step=1e-4):
    """Central differences of fourth order, with the derivative's axis last."""
    moves = step * np.eye(len(x))
    return np.stack([(8 * (f(x + d) - f(x - d)) - (f(x + 2 * d) - f(x - 2 * d))) / (12 * step) for d in moves], -1)
