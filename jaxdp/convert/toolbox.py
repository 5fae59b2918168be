"""Models in pymdptoolbox's layout: one transition matrix for each action."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdp.convert.matrices import dense, entries_at, is_sparse, nonzeros
from jaxdp.models import inputs
from jaxdp.models.base import Model
from jaxdp.models.dense import MDP
from jaxdp.models.ragged import from_entries
from jaxdp.numerics.arrays import is_traced


def from_toolbox(
    P: Any,
    R: Any,
    *,
    mask: ArrayLike | list | None = None,
    terminal: ArrayLike | list | None = None,
    start: ArrayLike | list | None = None,
) -> Model:
    """A model from the arrays that pymdptoolbox takes. With dense arrays it works under any transform.

    The number of axes of `R` says what it means, so nothing is guessed when S equals A.

    Args:
        P: `[A, S, S]`, or a list, tuple or object array of A matrices `[S, S]`, dense or sparse.
        R: `[S]` by state, `[S, A]` by pair (dense or sparse), or by transition in any form that `P` can take.
        mask: `[S, A]`, as for `MDP`.
        terminal: As for `MDP`.
        start: As for `MDP`.

    Returns:
        A sparse model, as from `from_scipy`, if any matrix of `P` is sparse. Otherwise an `MDP`.

    Example:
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
    paid = _matrices("R", R)
    if paid:
        _require_square("R", paid, S, A)
    # Lists of numbers take their type from the other argument.
    dtype = inputs.float_dtype(*(x for given in (P, R) for x in (given if _is_sequence(given) else [given])))
    keywords: dict[str, Any] = {"mask": mask, "terminal": terminal, "start": start}

    if not any(map(is_sparse, moves)):
        reward = _stack("R", paid) if paid else _by_pair(R, S, A)
        table = _stack("P", moves)
        # Half precision is left for the constructor, which allows for its rounding.
        return MDP(table if table.dtype.itemsize < 4 else table.astype(dtype), reward.astype(dtype), **keywords)

    state, next_state, prob = zip(*(nonzeros(f"P[{a}]", x) for a, x in enumerate(moves)), strict=True)
    if paid:
        reward = np.concatenate([entries_at(f"R[{a}]", paid[a], state[a], next_state[a]) for a in range(A)])
    else:
        reward = _by_pair(R, S, A)
    pair = np.concatenate([s * A + a for a, s in enumerate(state)])
    return from_entries(
        (S, A), pair, np.concatenate(next_state), np.concatenate(prob), reward.astype(dtype), **keywords
    )


def _is_sequence(x: Any) -> bool:
    return isinstance(x, list | tuple) or (isinstance(x, np.ndarray) and x.dtype == object and x.ndim > 0)


def _matrices(name: str, x: Any) -> list[Any]:
    """The matrix of each action, or an empty list if `x` is not made of matrices."""
    if is_sparse(x):
        return []
    if not _is_sequence(x):
        x = inputs.as_array(name, x)
        # Slicing a concrete JAX array inside `jit` would give tracers, which cannot be checked.
        return list(x if is_traced(x) else np.asarray(x)) if x.ndim == 3 else []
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
    arrays = [dense(name, matrix) for matrix in matrices]
    return (jnp if is_traced(arrays) else np).stack(arrays, axis=1)


def _by_pair(R: Any, S: int, A: int) -> Any:
    reward = _numbers("R", R)
    if reward.shape == (S,):
        if is_traced(reward):
            return jnp.broadcast_to(reward[:, None], (S, A))
        return np.broadcast_to(np.asarray(reward)[:, None], (S, A))
    if reward.shape != (S, A):
        remedy = " Pass R.T." if reward.shape == (A, S) else ""
        raise ValueError(
            f"R must have shape [S] = {(S,)}, [S, A] = {(S, A)} or [A, S, S] = {(A, S, S)}, but has shape "
            f"{reward.shape}.{remedy}"
        )
    return reward if is_traced(reward) else np.asarray(reward)
