"""What every kind of model is, and the few private operations that it offers to solvers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxdp.models.band import Band
from jaxdp.models.discount import Survival
from jaxdp.models.pytree import Immutable
from jaxdp.models.rows import RowFunction, map_rows
from jaxdp.numerics.autodiff import guarded, transpose
from jaxdp.numerics.compiling import compiled
from jaxdp.numerics.concrete import is_traced, spans_hosts, to_host
from jaxdp.numerics.exporting import exportable
from jaxdp.numerics.floats import is_nonzero
from jaxdp.plan import Structure

Map = Callable[[Array], Array]


class RowSums(NamedTuple):
    """What one pass over the transitions finds."""

    mass: Float[Array, "S A"]
    """The sum of each row's probabilities. Far from 1, or NaN, if the row has a bad entry."""
    reward: Float[Array, "S A"]
    reward_error: Float[Array, "S A"] | None
    """A bound on the rounding in `reward`, if that is a computed mean."""
    terms: Array | None = None
    """`Structure.terms`, where terms that cancel can raise it."""


class Differences(NamedTuple):
    """The mean change of a vector over one step, taken so that a small change is accurate."""

    mean: Float[Array, "S A"]
    size: Float[Array, "S A"]
    """The mean of the change's absolute value."""
    error: Float[Array, "S A"]
    """A bound on the rounding in `mean`."""


@exportable
class Outcomes(NamedTuple):
    """Some transitions, as arrays that broadcast together."""

    state: Array
    next_state: Array
    prob: Array
    reward: Array | None
    """None unless rewards depend on the outcome."""


class Entries(NamedTuple):
    """All transitions, as flat lists."""

    pair: Int[Array, " n"]
    """s * A + a."""
    next_state: Int[Array, " n"]
    prob: Float[Array, " n"]

    @classmethod
    def of(cls, table: Outcomes, pairs: Array | None = None) -> "Entries":
        """From outcomes along the last axis. By default the other axes run over all the pairs."""
        next_state, prob = jnp.broadcast_arrays(table.next_state, table.prob)
        pairs = jnp.arange(prob.size // prob.shape[-1], dtype=jnp.int32) if pairs is None else pairs
        return cls(jnp.repeat(pairs, prob.shape[-1]), next_state.ravel().astype(jnp.int32), prob.ravel())

    def moves(self) -> tuple[Array, Array]:
        """The pairs and the next states, with -1 for one that cannot occur."""
        return self.pair, jnp.where(is_nonzero(self.prob), self.next_state, -1)


class Model(Immutable, ABC):
    """A finite Markov decision process, without its discount.

    Attributes:
        mask: `[S, A]`, True where the action is available, or None.
        terminal: `[S]`, True for states that end the episode and are worth 0, or None.
        start: `[S]`, the distribution of the first state, or None.
    """

    mask: Bool[Array, "S A"] | None = None
    terminal: Bool[Array, " S"] | None = None
    start: Float[Array, " S"] | None = None
    _reward: Any = None
    _band: Band | None = None
    _payoff: Float[Array, " S"] | None = None
    """What arriving in each state adds to the step's reward. Only a call with a `terminal_value` sets it."""
    _survival: Survival | None = None
    """Only a call with a discount that varies sets it."""
    _common = ("_reward", "_band", "_payoff", "_survival", "mask", "terminal", "start")

    def __repr__(self) -> str:
        try:
            parts = [f"{self.n_states:,} states", f"{self.n_actions:,} actions", *self._details()]
            parts.append(self.dtype.name)
        except (AttributeError, TypeError, IndexError):  # Leaves can be anything, as in `in_axes`.
            return f"{type(self).__name__}(...)"
        if self._batch_shape:
            parts.append(f"batch {self._batch_shape}")
        parts += [f"with {name}" for name in ("mask", "terminal", "start") if getattr(self, name) is not None]
        return f"{type(self).__name__}({', '.join(parts)})"

    def __getstate__(self) -> dict[str, Any]:
        """A process without 64-bit types rounds the arrays as it loads them, so it must take mean rewards anew."""
        has_means = self._checked and self._checked.reward_error is not None
        state = vars(self) | {"_checked": None} if has_means else vars(self)
        return jax.tree.map(lambda x: jnp.asarray(to_host(x)) if spans_hosts(x) else x, state)

    def replace(self, **arguments: Any) -> Self:
        """A copy with some of the constructor's arguments changed. It works under any transform."""
        if self._batch_shape:
            raise ValueError("This is a stack of models. Use jax.vmap(lambda model: model.replace(...))(stack).")
        current = self._arguments() | {"R": self._reward}
        current |= {"mask": self.mask, "terminal": self.terminal, "start": self.start}
        if unknown := arguments.keys() - current.keys():
            raise TypeError(f"{type(self).__name__} has no argument {min(unknown)!r}; it has {list(current)}.")
        # A band cannot be found from traced values. The old one is safe to keep: it is checked before use.
        same_moves = arguments.keys() <= {"R", "start"} or (
            is_traced(self, arguments) and arguments.keys() <= {"R", "start", "prob", "params", "mask", "terminal"}
        )
        model = self._unchecked(_band=self._band) if same_moves else self._unchecked()
        type(self).__init__(model, **(current | arguments))
        return model

    @property
    def n_states(self) -> int:
        """The number of states, S."""
        return self._shape[-2]

    @property
    def n_actions(self) -> int:
        """The number of actions, A."""
        return self._shape[-1]

    @property
    def dtype(self) -> jnp.dtype:
        """The floating-point type of the model, and of everything computed from it."""
        return self._reward.dtype

    @property
    def R(self) -> Float[Array, "S A"]:
        """The mean reward of each state and action."""
        if not self._reward_by_outcome:
            return self._reward
        if self._batch_shape:
            return jax.vmap(lambda model: model.R)(self)
        return (self._checked or row_sums(self)).reward

    @property
    def _reward_by_outcome(self) -> bool:
        return False

    @property
    def _shape(self) -> tuple[int, ...]:
        """`[..., S, A]`. A kind that has its own `_batch_shape` leaves the leading axes out."""
        return self._reward.shape

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        """The leading axes of stacked models."""
        return self._shape[:-2]

    def _unignored(self, pairs: Bool[Array, "S A"] | None = None) -> Bool[Array, "S A"]:
        """Those of the pairs, or of all, that are not masked and whose state is not terminal."""
        pairs = jnp.ones((self.n_states, self.n_actions), bool) if pairs is None else pairs
        pairs = pairs if self.mask is None else pairs & self.mask
        return pairs if self.terminal is None else pairs & ~self.terminal[:, None]

    # What solvers ask of a model. `Tabular` answers all of it from a sum over outcomes, and `MatrixFree` from
    # `_expect`. Rows are as stored: not normalised, and anything where they are ignored.

    @property
    @abstractmethod
    def _structure(self) -> Structure: ...

    @abstractmethod
    def _expect(self, v: Float[Array, " S"]) -> Float[Array, "S A"]:
        """The sum of prob * v[next_state] over each row."""

    @abstractmethod
    def _row_sums(self) -> RowSums: ...

    @abstractmethod
    def _differences(self, high: Array, low: Array) -> Differences:
        """The mean of v[next_state] - v[state] over each row, for v = high + low."""

    @abstractmethod
    def _restricted(self, actions: Int[Array, " S"] | None, weights: Array) -> "Model":
        """The one-action model with no rewards whose rows are weighted sums of these.

        `weights` is `[S]` for the given actions, or `[S, A]` if there are none.
        """

    @abstractmethod
    def _moves_far(self, place: Array) -> Bool[Array, "S A"]:
        """The pairs that can move by more than one place, however rarely. A negative place is exempt."""

    @property
    def _n_outcomes(self) -> int:
        """The length of the longest row."""
        return self.n_states

    def _outcomes(self, state: Int[Array, " n"], action: Int[Array, " n"]) -> Outcomes:
        """The outcomes `[n, K]` of some pairs, unless the `Structure` is `matrix_free`."""
        raise NotImplementedError

    def _row(self, state: Array, action: Array) -> Outcomes:
        """Those of one pair."""
        return jax.tree.map(lambda x: x[0], self._outcomes(state[None], action[None]))

    def _map_rows(self, fn: RowFunction, shared: bool) -> Any:
        """`fn` of each row, as tables. If `shared`, one state's rows may stand for others with the same outcomes."""
        return map_rows(self, fn)

    def _reweighted(self, fn: RowFunction, actions: Int[Array, " S"] | None, weights: Array) -> "Model":
        """`_restricted`, with the probabilities that `fn` gives for each row."""
        raise NotImplementedError

    def _entries(self) -> Entries:
        """Every outcome, if the `Structure` gives their number."""
        raise NotImplementedError

    def _edges(self, x: Float[Array, " S"]) -> Float[Array, "S A"]:
        """`_expect`, in which a chance too small to compute with has some larger weight."""
        return self._expect(x)

    def _edges_from(self, pairs: Float[Array, "S A"]) -> Float[Array, " S"]:
        """The transpose of `_edges`. Both take flags, and only where the result is positive counts."""
        return transpose(self._edges, pairs[:, 0])(pairs)

    def _numbered(self, start: Any) -> Any:
        """A start in which any state that is given by name is its index."""
        return start

    # For messages about a concrete model.

    def _name(self, state: int, action: int | None = None) -> str:
        return f"state {state}" if action is None else f"state {state}, action {action}"

    def _fault(self, state: int, action: int) -> str | None:
        """What is wrong with a bad pair, if this kind has its own words for it."""
        return None

    # Other forms of the same transitions, which a kind may know how to make faster.

    def _transition(self, transposed: bool) -> Map:
        """For a one-action model, x -> P x or its transpose."""

        def forward(x: Array) -> Array:
            return self._expect(x)[:, 0]

        return (lambda y: transpose(forward, y)(y)) if transposed else forward

    def _matrix(self) -> Float[Array, "S A S"]:
        """All transition probabilities."""
        return jax.vmap(self._expect, out_axes=2)(jnp.eye(self.n_states, dtype=self.dtype))

    def _tabulated(self) -> "Model":
        """The transitions stored, by a model that computes them."""
        return self

    def _approximate(self) -> "Model":
        """The transitions in their fastest form, such as float32, for sweeps whose result is checked."""
        return self

    def _for_batch(self) -> "Model":
        """The form for a batch whose members share these transitions."""
        return self

    def _expect_of(self, pairs: Int[Array, " n"], shared: bool) -> Map:
        """`_expect` for only these pairs s * A + a, if the `Structure` is `dense`. A batch may have `shared` them."""
        raise NotImplementedError

    def _expect_with_mass(self, v: Float[Array, " S"]) -> tuple[Array, Array] | None:
        """`_expect` and `RowSums.mass`, if one pass gives both sooner. It is for a model that is read only once."""
        return None

    def _magnitudes(self) -> "Model | None":
        """If terms of `_expect` can cancel, the model whose `_expect` adds up their sizes."""
        return None


@compiled()
def row_sums(model: Model) -> RowSums:
    """`model._row_sums()`, with derivatives that ignored entries cannot spoil."""
    return guarded(lambda model: model._row_sums(), lambda model: model._cleaned(), model)
