"""The model that computes its transitions when they are needed."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp import plan
from jaxdp.models import checks, inputs
from jaxdp.models.base import Entries, Model, Outcomes
from jaxdp.models.functions import Builtin, Function, Lifted, as_given, as_params, lift, without_nan
from jaxdp.models.rows import RowFunction
from jaxdp.models.sparse import SparseMDP, reweighted, set_band
from jaxdp.models.sums import Term, block_width, expect_one_by_one, suits_one_by_one, sum_outcomes
from jaxdp.models.tabular import Tabular
from jaxdp.numerics.arrays import first_largest, select
from jaxdp.numerics.autodiff import finite
from jaxdp.numerics.compiling import compiled
from jaxdp.numerics.memory import MAX_INDEX, require_indexable, require_memory
from jaxdp.plan import Structure


def _indices() -> list[jax.ShapeDtypeStruct]:
    """What `step` gets: JAX's default integers. In 64-bit mode, int32 would make `s / 2` a float32."""
    return [jax.ShapeDtypeStruct((), jnp.result_type(int))] * 3


class EventMDP(Tabular):
    """A model given by what each random event does. It suits models too large to store.

    Events are worked through in chunks, so memory is O(S * A) however many there are.

    Args:
        step: `step(params, s, a, e) -> (next_state, prob, reward)`, on scalars. It is called on available
            pairs only. It is traced now, with the globals and arrays that it reads. Pass what varies through
            `params`, since other numbers inside it need another compilation.
        params: A pytree of arrays, which can be batched and differentiated.
        n_states: S.
        n_actions: A.
        n_events: The number of events.
        R: `[S, A]`, rewards to use in place of those from `step`.
        bandwidth: As for `SparseMDP`. It is found for concrete models of up to 4 million transitions.
        mask: As for `MDP`.
        terminal: As for `MDP`.
        start: As for `MDP`.

    Examples:
        >>> def step(p, s, a, e):  # Event 1 moves on, and pays 1.
        ...     return (s + e) % 3, jnp.where(e == 1, p, 1 - p), 1.0 * e
        >>> mdp = jaxdp.EventMDP(step, 0.5, n_states=3, n_actions=1, n_events=2)
        >>> mdp.R[:, 0]
        Array([0.5, 0.5, 0.5], dtype=float32)
    """

    _params: Any
    _step: Function | Builtin
    _captured: tuple = ()
    _sizes: tuple[int, int, int]
    _bandwidth: int | None = None
    _guarded: bool = False
    """Whether to keep derivatives away from outcomes that are not finite."""
    _leaves = ("_params", "_captured")
    _static = ("_step", "_sizes", "_bandwidth", "_guarded")

    def __init__(
        self,
        step: Callable[[Any, Array, Array, Array], tuple[Any, Any, Any]],
        params: Any,
        *,
        n_states: int,
        n_actions: int,
        n_events: int,
        R: ArrayLike | list | None = None,
        bandwidth: int | None = None,
        mask: ArrayLike | list | None = None,
        terminal: ArrayLike | list | None = None,
        start: ArrayLike | list | None = None,
    ) -> None:
        S = inputs.count("n_states", n_states)
        A = inputs.count("n_actions", n_actions)
        E = inputs.count("n_events", n_events)
        require_indexable(S, A)
        if E > MAX_INDEX:
            raise ValueError(f"{E:,} events overflow int32 indices. Merge events that have the same outcome.")
        params = as_params(params)
        function, captured = lift("step", step, params, *_indices())
        if isinstance(function, Function):
            _check_result(function.result)
        vars(self).update(_params=params, _step=function, _captured=captured, _sizes=(S, A, E))
        require_memory(
            (8 * S * A * self.dtype.itemsize + 4 * E // block_width(S * A, E)) / jax.device_count(),
            f"Solving a model of {S:,} states, {A:,} actions and {E:,} events",
            "Use fewer states, actions or events, or more devices.",
            self,
        )
        checks.finish(self, mask, terminal, start, R)
        set_band(self, bandwidth, _table)

    @property
    def step(self) -> Callable:
        """The function that defines the model."""
        return self._step.original

    @property
    def params(self) -> Any:
        """What `step` is given first."""
        return as_given(self._params)

    @property
    def _shape(self) -> tuple[int, ...]:
        return self._sizes[:2]

    @property
    def n_events(self) -> int:
        """The number of events."""
        return self._sizes[2]

    @property
    def dtype(self) -> jnp.dtype:
        params = self._params
        if n := len(self._batch_shape):
            params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[n:], x.dtype), params)
        return self._step.fitted(self._captured, params, *_indices()).dtype

    def _arguments(self) -> dict[str, Any]:
        sizes = dict(zip(("n_states", "n_actions", "n_events"), self._sizes, strict=True))
        return {
            "step": Lifted(self._step, self._captured),
            "params": self.params,
            **sizes,
            "bandwidth": self._bandwidth,
        }

    def _details(self) -> list[str]:
        return [f"{self.n_events:,} events"]

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self._step.batch_shape(self._captured, self._params)

    @property
    def _reward_by_outcome(self) -> bool:
        return self._reward is None

    @property
    def _n_outcomes(self) -> int:
        return self.n_events

    def _call_step(self, state: Array, action: Array, event: Array) -> Outcomes:
        """Calls `step` on index arrays that broadcast together, each running along one axis or all."""
        dtype = self.dtype

        def call(data: Any, index: list[Array]) -> tuple[Array, Array, Array]:
            def one(*index: Array) -> tuple[Array, Array, Array]:
                next_state, prob, reward = self._step(*data, *index)
                return inputs.indices(jnp.asarray(next_state)), jnp.asarray(prob, dtype), jnp.asarray(reward, dtype)

            return jnp.vectorize(one)(*index)

        data = (self._captured, self._params)
        index = [jnp.asarray(x, int) for x in (state, action, event)]
        next_state, prob, reward = call(lax.stop_gradient(data) if self._guarded else data, index)
        if self._guarded:
            # A reward such as log(0) has an infinite slope, which would turn its cotangent of zero into NaN. So
            # derivatives are taken with a harmless outcome in its place.
            fine = jnp.isfinite(prob) & jnp.isfinite(reward)
            first = jnp.unravel_index(first_largest(fine.ravel()), fine.shape)
            index = [jnp.where(fine, x, jnp.broadcast_to(x, fine.shape)[first]) for x in index]
            moving = call(select(fine.any(), data, lax.stop_gradient(data)), index)
            prob = jnp.where(fine, moving[1], prob)
            reward = jnp.where(fine, moving[2], reward)
        return Outcomes(state, next_state, prob, reward if self._reward_by_outcome else None)

    def _available(self, state: Array, action: Array) -> tuple[Array, Array]:
        """The same pairs, with the model's first available pair in place of each that is not."""
        if self.mask is None and self.terminal is None and self._reward is None:
            return state, action
        live = self._unignored(None if self._reward is None else self._reward != -jnp.inf)
        spare_state = first_largest(live.any(1))
        spare_action = first_largest(live[spare_state])
        keep = live[state, action]
        return jnp.where(keep, state, spare_state), jnp.where(keep, action, spare_action)

    def _columns(self) -> Callable[[Array | int, int], Outcomes]:
        pairs = self._available(jnp.arange(self.n_states)[:, None, None], jnp.arange(self.n_actions)[None, :, None])
        return lambda first, width: self._call_step(*pairs, first + jnp.arange(width)[None, None])

    def _sum(self, term: Term) -> Any:
        return sum_outcomes(term, self._columns(), self.n_states * self.n_actions, self.n_events, written_out=False)

    @property
    def _one_by_one(self) -> bool:
        return suits_one_by_one(self.n_states * self.n_actions, self.n_events)

    @property
    def _structure(self) -> Structure:
        terms = self.n_events if self._one_by_one else self._terms
        entries = math.prod(self._sizes)
        return Structure(terms, restricts="actions", table_entries=entries, entries=entries)

    def _entries(self) -> Entries:
        return Entries.of(self._columns()(0, self.n_events))

    def _expect(self, v: Array) -> Array:
        if not self._one_by_one:
            return super()._expect(v)
        columns = self._columns()
        return expect_one_by_one(lambda event: columns(event, 1)[1:3], self.n_events, v)[..., 0]

    def _outcomes(self, state: Array, action: Array) -> Outcomes:
        pairs = self._available(state[:, None], action[:, None])
        return self._call_step(*pairs, jnp.arange(self.n_events)[None])._replace(state=state[:, None])

    def _reweighted(self, fn: RowFunction, actions: Array | None, weights: Array) -> Model:
        return reweighted(self, fn, actions, weights)

    def _table(self) -> SparseMDP:
        """All transitions, stored."""
        table = self._columns()(0, self.n_events)
        reward = table.reward if self._reward_by_outcome else self._reward
        common = {name: getattr(self, name) for name in ("_band", "mask", "terminal", "start")}
        return SparseMDP._unchecked(next_state=table.next_state, prob=table.prob, _reward=reward, **common)

    def _tabulated(self) -> Model:
        return self._table()._with(_reward=None)

    def _restricted(self, actions: Array | None, weights: Array) -> Model:
        S, A, E = self._sizes
        if actions is None:
            actions = jnp.broadcast_to(jnp.arange(A, dtype=jnp.int32), (S, A))
        pairs = self._available(jnp.arange(S)[:, None], actions.reshape(S, -1))
        slots = jnp.broadcast_arrays(*pairs, weights.reshape(S, -1))
        sizes = (S, 1, E * slots[0].shape[1])
        chain = EventMDP._unchecked(_params=(self, slots), _step=Builtin(_mixed_step, self.dtype), _sizes=sizes)
        return chain._tabulated() if S * sizes[2] <= plan.CHAIN_ENTRIES else chain

    def _cleaned(self) -> Self:
        return self._with(_params=without_nan(self._params), _captured=without_nan(self._captured), _guarded=True)


_table = compiled()(EventMDP._table)


def _mixed_step(params: Any, s: Array, _: Array, event: Array) -> tuple[Array, Array, Array]:
    """The step of a policy's chain. Its events are the model's, once for each action that the policy mixes."""
    model, (states, actions, weights) = params
    slot, event = (0, event) if weights.shape[1] == 1 else divmod(event, model.n_events)
    outcome = model._call_step(states[s, slot], actions[s, slot], event)
    return outcome.next_state, weights[s, slot] * finite(outcome.prob), jnp.zeros_like(outcome.prob)


def _check_result(result: Any) -> None:
    if not isinstance(result, tuple | list) or [getattr(x, "shape", None) for x in result] != [()] * 3:
        shapes = jax.tree.map(lambda x: x.shape, result)
        raise ValueError(f"step must return three scalars (next_state, prob, reward), but their shapes are {shapes}.")
    if not jnp.issubdtype(result[0].dtype, jnp.integer):
        raise ValueError(f"step must return next_state as an integer, but it is {result[0].dtype}.")
