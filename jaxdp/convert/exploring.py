"""Models from a step function on any pytree, by finding every state that can be reached."""

import array
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdp.convert.found import FoundStates, entries, label
from jaxdp.convert.stepping import Stepper
from jaxdp.models import inputs
from jaxdp.models.sparse import SparseMDP
from jaxdp.numerics.concrete import eagerly_if_concrete, is_traced
from jaxdp.numerics.floats import is_float
from jaxdp.numerics.memory import require_memory

# The most bytes of next states in one batch. Larger batches leave the cache, and are no faster.
_BATCH_BYTES = 2**22
# Batches are padded to a power of this, so that `step` is compiled for few sizes.
_GROWTH = 16
# With fewer steps than this in a batch, the call costs more than the steps.
_NARROW = 64
# Then every so many batches, walks of this length look ahead. A corridor takes 16 times fewer calls.
_WALK_EVERY, _WALK_LENGTH = 16, 256
# What Python holds for a state besides its bytes, and what is held for a transition while the model is built.
_STATE_BYTES, _TRANSITION_BYTES = 150, 48


def from_step(
    step: Callable[..., tuple],
    params: Any,
    first: Any,
    *,
    n_actions: int,
    n_events: int | None = None,
    max_states: int = 5_000_000,
    ignore_draws: bool = False,
) -> tuple[SparseMDP, FoundStates]:
    """A sparse model of every state that can be reached from `first`, as in a JAX environment.

    Args:
        step: `step(params, state, action) -> (next, reward, done)`, or with events
            `step(params, state, action, event) -> (next, prob, reward, done)`. JAX traces it. A reward of `-inf`
            marks the action as unavailable. Two states are the same if all their entries are equal.
        params: A pytree of concrete arrays.
        first: The first state: any pytree of arrays.
        n_actions: The actions are the integers below this.
        n_events: The same for events, which are the step's only chance.
        max_states: Finding more is an error, which names the field that takes the most values.
        ignore_draws: A promise that what `step` draws from a random key changes none of its results. Without it, a
            step whose results are computed from a draw is refused, since one outcome would be taken for a sure thing.

    Returns:
        `(mdp, states)`. The model starts in state 0, and steps that are `done` lead to one added terminal state, the
        last. `states` has `size`, `state` and `index` for all the others, as a `Space` has.

    Examples:
        >>> def step(goal, x, action):  # Add 1 or double.
        ...     after = jnp.where(action == 0, x + 1, 2 * x)
        ...     return after, -1.0, after >= goal
        >>> mdp, states = jaxdp.from_step(step, 10, 1, n_actions=2)
        >>> states.size, round(float(jaxdp.solve(mdp, 1.0).value[states.index(3)]))
        (9, -2)
    """
    A = inputs.count("n_actions", n_actions)
    limit = inputs.count("max_states", max_states)
    E = None if n_events is None else inputs.count("n_events", n_events)
    if is_traced(params, first):
        raise ValueError(
            "from_step counts the states, so it needs concrete params and a concrete first state. Call it outside the "
            "transform and use mdp.replace inside, or state the model as a GridMDP."
        )
    if not any(np.size(x) for x in jax.tree.leaves(first)):
        raise ValueError(f"first must be a pytree that holds a number, but is {first!r}.")
    with eagerly_if_concrete():
        _require_room(1, A * (E or 1), 0)
        stepper = Stepper(step, params, first, A, E)
        if not ignore_draws and stepper.draws():
            raise ValueError(
                "The results of step are computed from a random key, so one draw would be taken for a sure thing. "
                "Leave the key out, and list what can happen: pass n_events, and return (next, prob, reward, done) "
                "from step(params, state, action, event). Only if no draw can change a result, pass ignore_draws=True."
            )
        rows, successors = _explore(stepper, limit)
        fields = stepper.fields(rows)
        return _model(stepper, rows, fields, successors), FoundStates.of(stepper.structure, fields)


def _batch_size(stepper: Stepper, n_states: int) -> int:
    most = max(1, _BATCH_BYTES // (math.prod(stepper.shape) * stepper.width))
    return min(_GROWTH ** math.ceil(math.log(n_states, _GROWTH)), most)


def _explore(stepper: Stepper, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """The packed states, and their successors `[N, A, E]` with -1 where there is none."""
    numbers = {bytes(stepper.width): -1, stepper.first: 0}
    queue = [stepper.first]
    successors = array.array("i")
    n_steps = math.prod(stepper.shape)

    def number(keys: list[bytes]) -> list[int]:
        found = [numbers.setdefault(key, len(numbers) - 1) for key in keys]
        queue.extend(reversed(list(itertools.islice(reversed(numbers), len(numbers) - 1 - len(queue)))))
        return found

    checked = 1
    for calls in itertools.count(1):
        done = len(successors) // n_steps
        if done == len(queue):
            break
        size = _batch_size(stepper, len(queue) - done)
        batch = queue[done : done + size]
        after = stepper.successors(stepper.rows(batch + batch[:1] * (size - len(batch))))
        successors.extend(number(stepper.keys(np.asarray(after)[: len(batch)])))
        if len(batch) * n_steps < _NARROW and calls % _WALK_EVERY == 0:
            number(stepper.keys(stepper.walks(stepper.rows(queue[-1:])[0], _WALK_LENGTH)))
        if len(queue) > limit:
            raise ValueError(_too_many(stepper, stepper.rows(queue), limit))
        if len(queue) > 1.25 * checked:  # Asking the system takes longer than a small batch.
            _require_room(checked := len(queue), n_steps, stepper.width)
    return stepper.rows(queue), np.asarray(successors).reshape(len(queue), *stepper.shape)


def _require_room(n_states: int, n_steps: int, width: int) -> None:
    size = n_states * (_STATE_BYTES + 3 * width + _TRANSITION_BYTES * n_steps)
    what = f"Exploring {n_states:,} states with {n_steps:,} steps each"
    require_memory(0, what, "Use a smaller environment.", on_host=size)


def _too_many(stepper: Stepper, rows: np.ndarray, limit: int) -> str:
    columns = (
        x for name, field in zip(stepper.names, stepper.fields(rows), strict=True) for x in entries(name, field).items()
    )
    name, values = max(((name, np.unique(column)) for name, column in columns), key=lambda pair: len(pair[1]))
    remedy = "If it is a counter that no reward, probability, `done` or other field reads, hold it fixed in step"
    if is_float(values):
        remedy = "If it only drifts by rounding, round it. If it is continuous, give it an axis of a GridMDP"
    return (
        f"More than max_states={limit:,} states can be reached. The field {name} takes the most values: "
        f"{len(values):,}, from {values[0]!s} to {values[-1]!s}. {remedy}. Otherwise raise max_states."
    )


def _model(stepper: Stepper, rows: np.ndarray, fields: list[np.ndarray], successors: np.ndarray) -> SparseMDP:
    N, size = len(rows), _batch_size(stepper, len(rows))
    batches = (stepper.payments(rows.take(range(i, i + size), axis=0, mode="clip")) for i in range(0, N, size))
    parts = list(zip(*batches, strict=True))
    dtype = inputs.float_dtype(parts[0][0], parts[1][0], *jax.tree.leaves(stepper.params))
    prob, reward = (np.concatenate(part)[:N] for part in parts)
    if fault := _first_fault(stepper, fields, prob, reward):
        s, what = fault
        raise ValueError(f"In the state ({label(stepper.names, [x[s] for x in fields])}), {what}")
    # Besides those that are done, only steps that are ignored have no successor.
    next_state = np.where(successors >= 0, successors, N)

    def with_end(table: np.ndarray, dtype: Any, fill: float) -> np.ndarray:
        return np.pad(table.astype(dtype), [(0, 1), (0, 0), (0, 0)], constant_values=fill)

    R = with_end(reward, dtype, 0)
    tables = with_end(next_state, np.int32, N), with_end(prob, dtype, 1 / prob.shape[-1])
    return SparseMDP(*tables, R if stepper.has_events else R[..., 0], terminal=np.arange(N + 1) == N, start=0)


def _first_fault(
    stepper: Stepper, fields: list[np.ndarray], prob: np.ndarray, reward: np.ndarray
) -> tuple[int, str] | None:
    """A state and what is wrong there. The model's own checks could name it only by its index."""
    for name, field in zip(stepper.names, fields, strict=True):
        if (bad := (field != field).any(tuple(range(1, field.ndim)))).any():
            return int(bad.argmax()), f"the field {name} holds NaN."
    available = ~((reward == -np.inf) & (prob > 0)).any(2)
    for s, a in np.argwhere(available & ~inputs.is_distribution(prob, inputs.row_tolerance(prob.shape[2])))[:1]:
        mass = prob[s, a].sum(dtype=float)
        remedy = inputs.row_remedy(mass) if (prob[s, a] >= 0).all() else "None may be negative or NaN."
        return s, f"action {a} has probabilities that sum to {mass:.7g} and are no distribution. {remedy}"
    for s, a, event in np.argwhere(available[..., None] & ~(reward < np.inf) & (prob > 0))[:1]:
        return s, f"action {a} has the reward {reward[s, a, event]}. It must be finite, or -inf if unavailable."
    if not available.any(1).all():
        return int(available.any(1).argmin()), "no action is available. Give it one, or if it is worth 0, set `done`."
    return None
