"""Checks of concrete models, with messages that name the first fault and its likely remedy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.models import inputs, probing, shortlist
from jaxdp.models.base import Model, RowSums, row_sums
from jaxdp.models.prepared import prepare
from jaxdp.numerics.compiling import compiled
from jaxdp.numerics.concrete import eagerly_if_concrete, is_traced, to_host
from jaxdp.numerics.memory import require_indexable


def finish(model: Model, mask: Any = None, terminal: Any = None, start: Any = None, R: Any = None) -> None:
    """Ends a constructor: stores the keywords that all models take, and checks the model if it is concrete."""
    S, A = model.n_states, model.n_actions
    if S == 0 or A == 0:
        raise ValueError(f"A model needs a state and an action, but has {S} states and {A} actions.")
    if not model._structure.action_shape:  # Otherwise pairs are never numbered.
        require_indexable(S, A)
    if R is not None:
        vars(model)["_reward"] = inputs.cast(inputs.shaped("R", R, (S, A), "[S, A]"), model.dtype)
    vars(model).update(
        mask=inputs.flags("mask", mask, (S, A), "[S, A]"),
        terminal=inputs.flags("terminal", terminal, (S,), "[S]"),
        start=None if start is None else inputs.distribution(model._numbered(start), S, model.dtype),
    )
    if not is_traced(model):
        vars(model)["_checked"] = check(model)


def require_model(mdp: Any) -> Model:
    """Raises unless `mdp` is one model."""
    if not isinstance(mdp, Model):
        hint = " Some converters, such as from_transitions, return a tuple: pass the first." * isinstance(mdp, tuple)
        raise TypeError(f"Expected a model, such as jaxdp.MDP(P, R), but got {type(mdp).__name__}.{hint}")
    if mdp._batch_shape:
        raise ValueError(
            f"This is a stack of models of shape {mdp._batch_shape}. Map over it with jax.vmap. Only "
            "backward_induction, simulate, and occupancy with a horizon take one model for each step."
        )
    return mdp


@compiled()
def _inspect(model: Model) -> tuple[RowSums | None, Array, Array]:
    """The sums to keep; the first state and action with each kind of fault, or -1; and that pair's mass and reward."""
    if model._structure.action_shape:  # It keeps no table.
        zeros = jnp.zeros(model.n_states, model.dtype)
        found, prepared = None, shortlist.greedy(model, zeros, zeros[0])
    else:
        found = row_sums(model)
        prepared = prepare(model, found)
        # A reward that is stored as it stands would only be copied.
        found = found._replace(reward=found.reward if model._reward_by_outcome else None)  # type: ignore[arg-type]
    first, numbers = [], []
    for bad in prepared.faults():
        s, a = divmod(jnp.argmax(bad.ravel()), bad.size // len(bad))
        action = a if prepared.shortlist is None else prepared.shortlist.actions[s, a]
        first.append([jnp.where(bad.any(), s, -1), action])
        numbers.append([prepared.mass[s, a], prepared.R[s, a]])
    return found, jnp.array(first), jnp.array(numbers)


def check(model: Model) -> RowSums | None:
    """Sums the rows of a concrete model, and raises ValueError if it is bad."""
    with eagerly_if_concrete(model):
        found, first, numbers = _inspect(model)
        bad_row, bad_reward, (stuck, _) = to_host(first).tolist()
        if bad_row[0] >= 0:
            raise ValueError(model._fault(*bad_row) or _explain_row(model, to_host(numbers)[0, 0], *bad_row))
        if bad_reward[0] >= 0:
            raise ValueError(
                model._fault(*bad_reward)
                or f"R{bad_reward} is {to_host(numbers)[1, 1]}. Rewards must be finite, or -inf to mark an action as "
                "unavailable."
            )
        if stuck >= 0:
            name = model._name(stuck)
            raise ValueError(
                f"{name[0].upper()}{name[1:]} has no available action. Give it one. Mark it in `terminal` only if the "
                "episode ends there and it is worth 0, since a policy may then seek it out."
            )
    return found._replace(reward=model._reward) if found and found.reward is None else found


_one_row = compiled()(Model._row)


def _explain_row(model: Model, mass: float, s: int, a: int) -> str:
    where = f"P[{s}, {a}] ({model._name(s, a)})"
    if model._structure.matrix_free:
        if reason := probing.explain(model, s, a):
            return reason
        return f"{where} sums to {mass:.7g}, not 1: `expect` must map ones to ones. {inputs.row_remedy(mass)}"
    row = jax.tree.map(to_host, _one_row(model, jnp.int32(s), jnp.int32(a)))
    next_state, prob = np.broadcast_arrays(row.next_state, row.prob)
    if (bad := ~(np.isfinite(prob) & (prob >= 0))).any():
        k = bad.argmax()
        return (
            f"{where} gives next state {next_state[k]} the probability {prob[k]:.6g}. Probabilities must be "
            "finite and not negative. If the action is unavailable, say so in `mask`."
        )
    if (bad := ((next_state < 0) | (next_state >= model.n_states)) & (prob > 0)).any():
        return (
            f"{where} has the successor {next_state[bad.argmax()]}, out of the range 0 to "
            f"{model.n_states - 1}. States count from 0; clip moves at the edges."
        )
    total = prob.sum(dtype=float)
    if total == 0:
        remedy = "If the action is unavailable, say so in `mask`; if the state ends the episode, in `terminal`."
    elif 0.9 < total < 1:
        remedy = f"If it is a truncated distribution, add the tail to its last outcome. {inputs.row_remedy(total)}"
    else:
        remedy = f"The last axis must be the distribution of the next state. {inputs.row_remedy(total)}"
    return f"{where} sums to {total:.7g}, not 1. {remedy}"
