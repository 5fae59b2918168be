"""Models from SciPy's sparse matrices, read through their methods so that SciPy is not imported."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxdp.models import inputs
from jaxdp.models.ragged import RaggedMDP, from_entries
from jaxdp.models.sparse import SparseMDP
from jaxdp.numerics.arrays import is_traced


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
        R: `[S, A]` or `[S * A]`, which may be traced, or a matrix of P's shape with each transition's reward.
        mask: As for `MDP`.
        terminal: As for `MDP`.
        start: As for `MDP`.

    Returns:
        A `SparseMDP`, or a model that stores rows of like length together if padding would waste memory.

    Example:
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
    pair, next_state, prob = nonzeros("P", P)
    reward = R if is_sparse(R) else inputs.as_array("R", R)
    if reward.shape in ((S, A), (S * A,)):
        reward = dense("R", reward).reshape(S, A)
    elif reward.shape == P.shape:
        reward = entries_at("R", reward, pair, next_state)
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
    """A NumPy or JAX array of real numbers, from a sparse matrix too."""
    return inputs.as_array(name, x.toarray() if is_sparse(x) else x)


def nonzeros(name: str, matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, column and value of each nonzero of a sparse or dense matrix."""
    if not is_sparse(matrix):
        matrix = _on_host(name, matrix)
        row, column = np.nonzero(matrix)
        return row, column, matrix[row, column]
    # Going through CSR adds up the repeats of a COO matrix, in a copy.
    entries = matrix.tocsr().tocoo()
    keep: Any = slice(None) if inputs.as_array(name, entries.data).all() else entries.data != 0
    return entries.row[keep].astype(np.int64), entries.col[keep], entries.data[keep]


def entries_at(name: str, matrix: Any, row: np.ndarray, column: np.ndarray) -> np.ndarray:
    """`matrix[row, column]` as a vector, for a sparse or dense matrix."""
    if not len(row):  # SciPy answers an empty index with a sparse matrix.
        return np.zeros(0, matrix.dtype)
    matrix = matrix.tocsr() if is_sparse(matrix) else _on_host(name, matrix)
    return inputs.as_array(name, matrix[row, column]).ravel()


def _on_host(name: str, x: Any) -> np.ndarray:
    if is_traced(x):
        raise ValueError(
            f"{name} is traced, but a sparse model is laid out on the host. Convert outside the transform, "
            "and inside it use mdp.replace(R=...) with rewards [S, A]."
        )
    return np.asarray(inputs.as_array(name, x))
