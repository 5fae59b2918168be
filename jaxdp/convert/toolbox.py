"""Models in pymdptoolbox's layout: one transition matrix for each action."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdp.convert.entries import from_entries, require_pairs
from jaxdp.convert.matrices import dense, is_sparse, nonzeros, outcomes
from jaxdp.models import inputs
from jaxdp.models.base import Model
from jaxdp.models.dense import MDP
from jaxdp.numerics.autodiff import overwrite
from jaxdp.numerics.concrete import is_traced, to_host
from jaxdp.numerics.modes import plain_modes


@plain_modes()
def from_toolbox(
    P: Any,
    R: Any,
    *,
    mask: ArrayLike | list | None = None,
    terminal: ArrayLike | list | None = None,
    start: ArrayLike | list | None = None,
) -> Model:
    """A model from the arrays that pymdptoolbox takes. With dense arrays it works under any transform.

    The form of `R` says what it means, so nothing is guessed when S equals A.

    Args:
        P: `[A, S, S]`, or a list, tuple or object array of A matrices `[S, S]`, dense or sparse.
        R: `[S]` by state, `[S, A]` by pair (dense or sparse), or by transition in any form that `P` can take.
            A tuple of A arrays `[S]`, which is how a solver keeps its `.R`, has one for each action.
        mask: `[S, A]`, as for `MDP`.
        terminal: As for `MDP`. These states are worth 0, so a reward by state must be 0 in them.
        start: As for `MDP`.

    Returns:
        A sparse model, as from `from_scipy`, if any matrix of `P` is sparse. Otherwise an `MDP`.

    Examples:
        >>> stay, swap = [[1, 0], [0, 1]], [[0, 1], [1, 0]]
        >>> jaxdp.from_toolbox([stay, swap], [0, 5]).R
        Array([[0., 0.],
               [5., 5.]], dtype=float32)
    """
    moves = _matrices("P", P)
    if not moves:
        shape = P.shape if is_sparse(P) else dense("P", P).shape
        raise ValueError(
            f"P must have shape [A, S, S] or be a list of A matrices [S, S], but has shape {shape}. For one "
            "action pass [P], and for one sparse matrix [S * A, S] use jaxdp.from_scipy."
        )
    S, A = moves[0].shape[-1], len(moves)
    _require_square("P", moves, S, A)
    paid = [] if _is_by_action(R, S, A) else _matrices("R", R)
    if paid:
        _require_square("R", paid, S, A)
    # Lists of numbers take their type from the other argument.
    dtype = inputs.float_dtype(*(x for given in (P, R) for x in (given if _is_sequence(given) else [given])))
    keywords: dict[str, Any] = {"mask": mask, "terminal": terminal, "start": start}

    if not any(map(is_sparse, moves)):
        reward = _stack("R", paid) if paid else _by_pair(R, S, A, terminal)
        table = _stack("P", moves)
        # Half precision is left for the constructor, which allows for its rounding.
        return MDP(table if table.dtype.itemsize < 4 else table.astype(dtype), reward.astype(dtype), **keywords)

    require_pairs(S, A, "Use fewer states or actions.")
    entries = [
        outcomes(f"P[{a}]", x, f"R[{a}]", paid[a]) if paid else nonzeros(f"P[{a}]", x) for a, x in enumerate(moves)
    ]
    _, next_state, prob, *by_transition = map(np.concatenate, zip(*entries, strict=True))
    reward = by_transition[0] if paid else _by_pair(R, S, A, terminal)
    pair = np.concatenate([state * A + a for a, (state, *_) in enumerate(entries)])
    return from_entries((S, A), pair, next_state, prob, reward.astype(dtype), **keywords)


def _is_sequence(x: Any) -> bool:
    return isinstance(x, list | tuple) or (isinstance(x, np.ndarray) and x.dtype == object and x.ndim > 0)


def _matrices(name: str, x: Any) -> list[Any]:
    """The matrix of each action, or an empty list if `x` is not made of matrices."""
    if is_sparse(x):
        return []
    if not _is_sequence(x):
        x = inputs.as_array(name, x)
        # Slicing a concrete JAX array inside `jit` would give tracers, which cannot be checked.
        return list(x if is_traced(x) else to_host(x)) if x.ndim == 3 else []
    if len(x) == 0 or (not is_sparse(x[0]) and _numbers(name, x[0]).ndim != 2):
        return []
    return [item if is_sparse(item) else _numbers(f"{name}[{a}]", item) for a, item in enumerate(x)]


def _numbers(name: str, x: Any) -> Any:
    return dense(name, x.tolist() if isinstance(x, np.ndarray) and x.dtype == object else x)


def _require_square(name: str, matrices: list[Any], S: int, A: int) -> None:
    if len(matrices) != A:
        raise ValueError(f"{name} must hold one matrix for each of P's {A} actions, but has {len(matrices)}.")
    for a, matrix in enumerate(matrices):
        if matrix.shape != (S, S):
            raise ValueError(
                f"{name}[{a}] must have shape [S, S] = {(S, S)}, but has shape {matrix.shape}. The axes must "
                "be [action, state, next]; for [state, action, next] use jaxdp.MDP."
            )


def _stack(name: str, matrices: list[Any]) -> Any:
    arrays = [dense(f"{name}[{a}]", matrix) for a, matrix in enumerate(matrices)]
    return (jnp if is_traced(arrays) else np).stack(arrays, axis=1)


def _is_by_action(R: Any, S: int, A: int) -> bool:
    """Whether `R` is a solver's `.R`. Its vectors are rows `[1, S]` if it was given NumPy matrices."""
    return isinstance(R, tuple) and len(R) == A and all(getattr(x, "shape", None) in ((S,), (1, S)) for x in R)


def _by_pair(R: Any, S: int, A: int, terminal: Any) -> Any:
    if _is_by_action(R, S, A):
        vectors = [dense(f"R[{a}]", x).reshape(S) for a, x in enumerate(R)]
        # A solver that was given rewards by state keeps that one array for every action.
        if A > 1 and all(x is R[0] for x in R):
            return _by_state(vectors[0], A, terminal)
        return _stack("R", vectors)
    reward = R if is_sparse(R) else _numbers("R", R)
    if reward.shape not in ((S,), (S, A)):
        remedy = " Pass R.T." if reward.shape == (A, S) else ""
        raise ValueError(
            f"R must have shape [S] = {(S,)}, [S, A] = {(S, A)} or [A, S, S] = {(A, S, S)}, but has shape "
            f"{reward.shape}.{remedy}"
        )
    reward = dense("R", reward)
    if reward.ndim == 1:
        return _by_state(reward, A, terminal)
    return reward if is_traced(reward) else to_host(reward)


def _by_state(reward: Any, A: int, terminal: Any) -> Any:
    """The rewards `[S, A]`. One in a terminal state is meant as its payoff, which the model would ignore."""
    ends = inputs.flags("terminal", terminal, reward.shape, "[S]")
    if is_traced(reward, ends):
        reward = jnp.asarray(reward, inputs.float_dtype(reward))
        if ends is not None:
            # NaN in the terminal states alone would be ignored too.
            reward = overwrite(reward, (ends & (jnp.abs(reward) > 0)).any(), jnp.nan)
        return jnp.broadcast_to(reward[:, None], (len(reward), A))
    reward = to_host(reward)
    for s in np.flatnonzero(ends is not None and to_host(ends) & (np.abs(reward) > 0))[:1]:
        raise ValueError(
            f"R[{s}] is {reward[s]:g}, but state {s} is terminal, so it is worth 0 and that would never be paid. To "
            "give a payoff, set it to 0 here and pass the rewards to the solver as `terminal_value`, or pay it on the "
            "way in, with rewards [A, S, S]."
        )
    return np.broadcast_to(reward[:, None], (len(reward), A))
