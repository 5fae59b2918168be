"""What every kind of model is: an immutable pytree that offers solvers a few private operations."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxdp.models.band import Band
from jaxdp.numerics.arrays import is_traced
from jaxdp.numerics.autodiff import guarded
from jaxdp.numerics.exporting import exportable
from jaxdp.numerics.sharding import compiled


class Survey(NamedTuple):
    """What one pass over the transitions finds."""

    mass: Float[Array, "S A"]
    """Each row's sum. Far from 1, or NaN, if the row has a bad entry."""
    reward: Float[Array, "S A"]
    reward_error: Float[Array, "S A"] | None
    """A bound on the rounding in `reward`, if that is a computed mean."""
    terms: Array | None = None
    """`Model._product_terms`, where terms that cancel can raise it."""


class Differences(NamedTuple):
    """The mean change of a vector over one step, taken so that a small change is accurate."""

    drift: Float[Array, "S A"]
    spread: Float[Array, "S A"]
    """The size of the terms in `drift`."""
    error: Float[Array, "S A"]
    """A bound on the rounding in `drift`."""


@exportable
class Outcomes(NamedTuple):
    """Some transitions, as arrays that broadcast together."""

    state: Array
    next_state: Array
    prob: Array
    reward: Array | None
    """None unless rewards depend on the outcome."""


class Model(ABC):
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
    # Set when concrete input has passed its checks. It is no leaf, so it never outlives the arrays checked.
    _checked: Survey | None = None

    _leaves: ClassVar[tuple[str, ...]] = ()
    _static: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        leaves = (*cls._leaves, "_reward", "_band", "mask", "terminal", "start")
        keys = [jax.tree_util.GetAttrKey(name) for name in leaves]

        def flatten(model: Model) -> tuple[list, tuple]:
            return [getattr(model, name) for name in leaves], tuple(getattr(model, n) for n in cls._static)

        def flatten_with_keys(model: Model) -> tuple[list, tuple]:
            children, static = flatten(model)
            return list(zip(keys, children, strict=True)), static

        def unflatten(static: tuple, children: Any) -> Model:
            return cls._unchecked(**dict(zip(leaves + cls._static, (*children, *static), strict=True)))

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
        if cls.__module__.startswith("jaxdp."):
            exportable(cls)

    @classmethod
    def _unchecked(cls, **fields: Any) -> Self:
        model = object.__new__(cls)
        vars(model).update(fields)
        return model

    def _with(self, **fields: Any) -> Self:
        return self._unchecked(**(vars(self) | {"_checked": None} | fields))

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"Models are immutable. Use mdp.replace({name}=...) to get a changed copy.")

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

    def replace(self, **arguments: Any) -> Self:
        """A copy with some of the constructor's arguments changed. It works under any transform."""
        current = self._arguments() | {"mask": self.mask, "terminal": self.terminal, "start": self.start}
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
    @abstractmethod
    def n_states(self) -> int:
        """The number of states, S."""

    @property
    @abstractmethod
    def n_actions(self) -> int:
        """The number of actions, A."""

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
        return (self._checked or survey(self)).reward

    # What a kind of model provides. Rows are as stored: not normalised, and anything where ignored.

    @abstractmethod
    def _arguments(self) -> dict[str, Any]:
        """The constructor's own arguments."""

    @abstractmethod
    def _expect(self, v: Float[Array, " S"]) -> Float[Array, "S A"]:
        """The sum of prob * v[next_state] over each row."""

    @abstractmethod
    def _survey(self) -> Survey: ...

    @abstractmethod
    def _differences(self, high: Array, low: Array) -> Differences:
        """The mean of v[next_state] - v[state] over each row, for v = high + low."""

    @abstractmethod
    def _follow(self, actions: Int[Array, " S"] | None, weights: Array) -> "Model":
        """The one-action model with no rewards whose rows are weighted sums of these.

        `weights` is `[S]` for the given actions, or `[S, A]` if there are none.
        """

    @abstractmethod
    def _cleaned(self) -> Self:
        """The same model with no NaN in its transitions."""

    @abstractmethod
    def _jumps(self, place: Array) -> Bool[Array, "S A"]:
        """The pairs that can move by more than one place, however rarely. A negative place is exempt."""

    @property
    @abstractmethod
    def _terms(self) -> int:
        """How many roundings can add up in a sum over one row."""

    @property
    def _product_terms(self) -> int:
        """The same for `_expect`, which may add in any order."""
        return self._terms

    @property
    def _stored_entries(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self))

    def _row(self, state: Array, action: Array) -> Outcomes | None:
        """The outcomes of one pair, if they can be listed."""
        return None

    def _as_chain(self) -> Callable[[Array], Array]:
        """`_expect` of a one-action model, as a map from `[S]` to `[S]`."""
        return lambda v: self._expect(v)[:, 0]

    @property
    def _tabulates(self) -> bool:
        """Whether the model computes its transitions, and they are few enough to store instead."""
        return False

    def _tabulated(self) -> "Model":
        return self

    def _roughly(self) -> "Model":
        """The transitions in their fastest form, such as float32, for sweeps whose result is checked."""
        return self

    def _magnitudes(self) -> "Model | None":
        """If terms of `_expect` can cancel, the model whose `_expect` adds up their sizes."""
        return None

    def _follow_pays(self, deterministic: bool) -> bool:
        """Whether `_follow` makes sweeps of a policy cheaper than whole backups."""
        return False

    @property
    def _follows_by_outcome(self) -> bool:
        """Whether `_follow` gives a model that lists its outcomes."""
        return self._follow_pays(deterministic=True)

    def _shared_by(self, batched: Self) -> bool:
        """Whether a batch, in which the flagged leaves vary, can do its backups as one matrix product."""
        return False

    def _matrix(self) -> Float[Array, "S A S"]:
        """All transition probabilities."""
        return jax.vmap(self._expect, out_axes=2)(jnp.eye(self.n_states, dtype=self.dtype))

    @property
    def _fits_matrix(self) -> bool:
        """Whether an S x S array is small enough, beside the model, to use for a direct solve."""
        return self.n_states <= 256

    @property
    def _reward_by_outcome(self) -> bool:
        return False

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        """The leading axes of stacked models."""
        return self._reward.shape[:-2]

    def _details(self) -> list[str]:
        return []

    def _explain_row(self, state: int, action: int) -> str | None:
        """Why the survey of a concrete model found a row bad, if its outcomes and its sum do not show that."""
        return None


@compiled()
def survey(model: Model) -> Survey:
    """`model._survey()`, with derivatives that ignored entries cannot spoil."""
    return guarded(lambda model: model._survey(), lambda model: model._cleaned(), model)
