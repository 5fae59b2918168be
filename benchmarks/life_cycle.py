"""A likelihood of choices over 40 ages, each with its own transitions, beside a `scan` written by hand."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxdp
from benchmarks import markdown
from benchmarks.markdown import ratio, seconds, target
from benchmarks.measure import Row, in_turn

AGES, HEALTHS = 40, 3
THETA = np.array([1.0, -0.8, -0.3, 0.95])
# The workload, and then a small model in two forms: levels of experience in each job, and whether P is dense.
FORMS = {"life_cycle": (30, False), "with 300 states": (10, False), "with 300 states, dense": (10, True)}


class Data(NamedTuple):
    next_state: Array | None
    prob: Array
    """`[T, S, A, K]`, or with no `next_state` the dense `[T, S, A, S]`."""
    features: tuple[Array, ...]
    survival: Array
    counts: Array


def build(levels: int, dense: bool) -> Data:
    """Stay at home, or take one of two jobs and gain experience in it. Learning slows, and health fails, with age."""
    S = levels * levels * HEALTHS
    age, state, job, learns, health = np.ogrid[:AGES, :S, :3, :2, :HEALTHS]
    first, second, now = np.unravel_index(state, (levels, levels, HEALTHS))
    gained = (np.minimum(x + learns * (job == k), levels - 1) for k, x in ((1, first), (2, second)))
    next_state = np.ravel_multi_index((*gained, health), (levels, levels, HEALTHS))
    drift, learning = np.exp(-2 * np.abs(health - now - age / AGES)), 0.9 - 0.6 * age / AGES
    prob = np.where(learns, learning, 1 - learning) * drift / drift.sum(-1, keepdims=True)
    next_state, prob = (x.reshape(AGES, S, 3, -1) for x in np.broadcast_arrays(next_state.astype(np.int32), prob))
    if dense:
        P = np.zeros((AGES, S, 3, S))
        np.add.at(P, (*np.indices(prob.shape)[:3], next_state), prob)
        next_state, prob = None, P
    wage = np.log1p((job == 1) * first + (job == 2) * 1.5 * second)
    features = tuple(1.0 * x[..., 0, 0] for x in np.broadcast_arrays(wage, job > 0, (job > 0) * now * age / AGES))
    counts = np.random.default_rng(0).poisson(1, features[0].shape) * 1.0
    return jax.tree.map(jnp.asarray, Data(next_state, prob, features, 1 - 0.002 * np.exp(0.08 * age.ravel()), counts))


def _rewards(theta: Array, data: Data) -> Any:
    return sum(theta[k] * feature for k, feature in enumerate(data.features))


def by_hand(theta: Array, data: Data) -> Array:
    def step(v: Array, age: tuple) -> tuple[Array, Array]:
        next_state, prob, R, survival = age
        q = R + theta[-1] * survival * (prob @ v if next_state is None else (prob * v[next_state]).sum(-1))
        v = jax.nn.logsumexp(q, axis=1)
        return v, q - v[:, None]

    ages = data.next_state, data.prob, _rewards(theta, data), data.survival
    return (data.counts * lax.scan(step, jnp.zeros(data.prob.shape[1]), ages, reverse=True)[1]).sum()


def ours(theta: Array, data: Data) -> Array:
    kind = jaxdp.MDP if data.next_state is None else jaxdp.SparseMDP
    models = jax.vmap(kind)(*jax.tree.leaves((data.next_state, data.prob)), _rewards(theta, data))
    gamma = theta[-1] * data.survival[:, None, None]
    return (data.counts * jaxdp.backward_induction(models, gamma, horizon=AGES, temperature=1.0).log_policy).sum()


def run(scale: float) -> Row:
    """The times of each task, in float64. Raises if the answers differ."""
    jax.config.update("jax_enable_x64", True)
    tasks = {}
    for form, (levels, dense) in FORMS.items():
        data = build(max(2, round(levels * scale**0.5)) if form == "life_cycle" else levels, dense)
        for task, transform in (("value and gradient", jax.value_and_grad), ("value", lambda f: f)):
            calls = {f.__name__: functools.partial(jax.jit(transform(f)), THETA, data) for f in (ours, by_hand)}
            tasks[f"{form}, {task}"], results = in_turn(calls, repeats=21)
            np.testing.assert_allclose(*(np.hstack(jax.tree.leaves(x)) for x in results.values()), rtol=1e-9)
    return {"tasks": tasks}


def report(result: Row) -> str:
    if "failure" in result:
        return f"life_cycle **failed**: {result['failure']}"
    rows = []
    for task, times in result["tasks"].items():
        speedup = times["by_hand"] / times["ours"]
        met = target("1x", speedup >= 1) if task.startswith("life_cycle") else ""
        rows.append([task, seconds(times["ours"]), seconds(times["by_hand"]), ratio(speedup), met])
    return markdown.table(["Workload", "jaxdp", "A scan by hand", "Ratio", "Target"], rows)
