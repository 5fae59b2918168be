"""Models from SciPy's sparse matrices, read through their methods so that SciPy is not imported."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxdp.convert.entries import from_entries, require_pairs
from jaxdp.models import inputs
from jaxdp.models.ragged import RaggedMDP
from jaxdp.models.sparse import SparseMDP
from jaxdp.numerics.concrete import is_traced, to_host


def from_scipy(
    P: Any,
    R: Any,
    *,
    mask: ArrayLike | list | None = None,
    terminal: ArrayLike | list | None = None,
    start: ArrayLike | list | None = None,
) -> SparseMDP | RaggedMDP:
    """A sparse model from a SciPy matrix, in memory that follows the nonzeros however uneven the rows are.

    Args:
        P: A sparse matrix or array `[S * A, S]` in any format. Row `s * A + a` is the distribution of the
            next state.
        R: `[S, A]`, `[S * A]` or `[S * A, 1]`, which may be traced, or a matrix of P's shape with each
            transition's reward. If it lists an entry twice, `P` must too, and they are then two outcomes.
        mask: As for `MDP`.
        terminal: As for `MDP`.
        start: As for `MDP`.

    Returns:
        A `SparseMDP`, or a model that stores rows of like length together if padding would waste memory.

    Examples:
        >>> import scipy.sparse
        >>> P = scipy.sparse.csr_array([[1, 0], [0.5, 0.5], [0, 1], [1, 0]])
        >>> jaxdp.from_scipy(P, [[0, 1], [2, 3]])
        SparseMDP(2 states, 2 actions, 2 successors, float32)
    """
    if not is_sparse(P):
        raise TypeError(
            f"P must be a SciPy sparse matrix [S * A, S], but is {type(P).__name__}. For a dense array use "
            "jaxdp.MDP, and for one matrix for each action use jaxdp.from_toolbox."
        )
    if len(P.shape) != 2 or 0 in P.shape or P.shape[0] % P.shape[1]:
        raise ValueError(
            f"P must have shape [S * A, S], but has shape {P.shape}. Give every pair a row, row s * A + a, "
            "and leave those of unavailable actions empty and False in `mask`."
        )
    S, A = P.shape[1], P.shape[0] // P.shape[1]
    require_pairs(S, A, "Use fewer states or actions.")
    reward = R if is_sparse(R) else inputs.as_array("R", R)
    if reward.shape in ((S, A), (S * A,), (S * A, 1), (1, S * A)):
        pair, next_state, prob = nonzeros("P", P)
        reward = dense("R", reward).reshape(S, A)
    elif reward.shape == P.shape:
        pair, next_state, prob, reward = outcomes("P", P, "R", reward)
    else:
        raise ValueError(
            f"R must have shape [S, A] = {(S, A)}, [S * A] = {(S * A,)} or [S * A, S] = {P.shape}, but has "
            f"shape {reward.shape}."
        )
    reward = reward.astype(inputs.float_dtype(prob, R))
    return from_entries((S, A), pair, next_state, prob, reward, mask=mask, terminal=terminal, start=start)


def is_sparse(x: Any) -> bool:
    """Whether this is a SciPy sparse matrix or array."""
    return hasattr(x, "tocsr")


def dense(name: str, x: Any) -> Any:
    """A NumPy or JAX array of rewards, from a sparse matrix too."""
    if _has_repeats(x):
        raise _repeated(name, x)
    return inputs.as_array(name, x.toarray() if is_sparse(x) else x)


def nonzeros(name: str, matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, column and value of each nonzero of a sparse or dense matrix."""
    if not is_sparse(matrix):
        matrix = _on_host(name, matrix)
        row, column = np.nonzero(matrix)
        return row, column, matrix[row, column]
    # Going through CSR adds up the repeats of a COO matrix, in a copy.
    entries = matrix.tocsr().tocoo()
    keep: Any = slice(None) if inputs.read(name, entries.data).all() else entries.data != 0
    return entries.row[keep].astype(np.int64), entries.col[keep], entries.data[keep]


def outcomes(name: str, P: Any, reward_name: str, R: Any) -> tuple[np.ndarray, ...]:
    """The row, column, probability and reward of each transition, from two matrices of one shape."""
    if not _has_repeats(R):
        row, column, prob = nonzeros(name, P)
        if not len(row):  # SciPy answers an empty index with a sparse matrix.
            return row, column, prob, np.zeros(0, R.dtype)
        R = R.tocsr() if is_sparse(R) else _on_host(reward_name, R)
        return row, column, prob, inputs.as_array(reward_name, R[row, column]).ravel()
    # Probabilities of one successor add up, but rewards do not: each belongs to the entry of P in its place.
    if is_sparse(P):
        row, column, prob = _stored(name, P)
        *places, reward = _stored(reward_name, R)
        if np.array_equal((row, column), places):
            return row, column, prob, reward
    raise _repeated(reward_name, R)


def _stored(name: str, matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every stored entry, by row and column. Those in one place keep their order."""
    entries = matrix.tocoo()
    row, column = entries.row, entries.col
    order = np.lexsort((column, row))
    return row[order].astype(np.int64), column[order], inputs.as_array(name, entries.data)[order]


def _has_repeats(x: Any) -> bool:
    """Whether this is a sparse matrix that stores two entries in one place."""
    if not is_sparse(x) or x.format not in ("coo", "csr", "csc", "bsr"):
        return False
    summed = x.tocsr(copy=True)
    summed.sum_duplicates()
    return summed.nnz < x.nnz


def _repeated(name: str, rewards: Any) -> ValueError:
    row, column, _ = _stored(name, rewards)
    at = np.argmax((row[1:] == row[:-1]) & (column[1:] == column[:-1]))
    return ValueError(
        f"{name} lists the entry ({row[at]}, {column[at]}) more than once, and SciPy would add those rewards up. "
        f"If that is meant, call {name}.sum_duplicates() first. If each is the reward of one outcome, give a "
        "sparse P and R the same entries, repeats included."
    )


def _on_host(name: str, x: Any) -> np.ndarray:
    if is_traced(x):
        raise ValueError(
            f"{name} is traced, but a sparse model is laid out on the host. Convert outside the transform, "
            "and inside it use mdp.replace(R=...) with rewards [S, A]."
        )
    return to_host(inputs.as_array(name, x))
