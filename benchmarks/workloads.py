"""The workloads: their models, their targets, and the settings that each peer tries."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxdp
from benchmarks.measure import Row
from benchmarks.tables import Tables
from jaxdp import problems


class Answer(NamedTuple):
    """What is asked of a jitted solve. No rival returns a table of action values either."""

    value: Array
    policy: Array | None
    error_bound: Array
    iterations: Array
    converged: Array


class Case(NamedTuple):
    """One solve, or a batch over the discount, the policy or the model."""

    model: jaxdp.Model
    gamma: float | Array
    policy: Array | None = None
    tol: float = 1e-6
    stacked: bool = False
    """Whether the model is itself a batch."""
    de_moor: Row | None = None
    """The arguments of `problems.perishable`, for a model that has no stored table."""

    @property
    def batched(self) -> bool:
        return self.stacked or self.policy is not None or np.ndim(self.gamma) > 0

    @property
    def arguments(self) -> tuple:
        """What every side's program takes. A single discount stays a Python float inside, as in a user's function."""
        return self.model, self.gamma if np.ndim(self.gamma) else None, self.policy, self.tol

    def mapped(self, solve: Callable) -> Callable:
        """`solve(model, gamma, policy, tol)` for each member, as a function of the `arguments`."""
        return _mapped(solve, *self._form)

    @property
    def _form(self) -> tuple[float | None, bool, bool]:
        return None if np.ndim(self.gamma) else self.gamma, self.stacked, self.batched

    def program(self) -> Any:
        """The jitted default solver."""
        return _program(*self._form)

    def solve(self) -> Answer:
        return jax.block_until_ready(self.program()(*self.arguments))

    def tables(self) -> Tables:
        model = self.model
        if self.de_moor:
            model = jaxdp.to_sparse(problems.perishable(**self.de_moor, form="events"))
        if isinstance(model, jaxdp.MDP):
            return Tables(None, model.P, model.R, self.gamma, self.policy)
        return Tables(model.next_state, model.prob, model.R, self.gamma, self.policy)


def _mapped(solve: Callable, fixed_gamma: float | None, stacked: bool, batched: bool) -> Callable:
    def one(model: jaxdp.Model, gamma: Array | None, policy: Array | None, tol: Array) -> Any:
        return solve(model, fixed_gamma if gamma is None else gamma, policy, tol)

    return jax.vmap(one, in_axes=(0 if stacked else None, 0, 0, None)) if batched else one


def _by_default(model: jaxdp.Model, gamma: Array, policy: Array | None, tol: Array) -> Answer:
    found = jaxdp.solve(model, gamma, tol=tol) if policy is None else jaxdp.evaluate(model, policy, gamma, tol=tol)
    return Answer(
        found.value, found.policy if policy is None else None, found.error_bound, found.iterations, found.converged
    )


@functools.cache
def _program(*form: Any) -> Any:
    return jax.jit(_mapped(_by_default, *form))


def _dirichlet(seed: int, alpha: float, shape: tuple[int, ...]) -> Array:
    """NumPy draws these far faster than JAX. Past 2**25 entries, the rows repeat on the device."""
    n_rows, width = math.prod(shape[:-1]), shape[-1]
    rows = np.random.default_rng(seed).dirichlet(np.full(width, alpha), min(n_rows, 2**25 // width))
    return jnp.resize(jnp.asarray(rows), shape)


def _scaled(size: int, factor: float) -> int:
    return max(4, round(size * factor))


def _discounts(count: int) -> Array:
    return jnp.asarray(1 - np.logspace(-1, -3, count))


def _dense(seed: int, scale: float) -> Case:
    return Case(problems.random_dense(seed, _scaled(3000, scale**0.5), 10), 0.999)


def _discount_sweep(seed: int, scale: float) -> Case:
    return Case(problems.random_dense(seed, _scaled(500, scale**0.5), 10), _discounts(256))


def _policy_batch(seed: int, scale: float) -> Case:
    model = _discount_sweep(seed, scale).model
    return Case(model, 0.99, _dirichlet(seed + 1, 1.0, (1024, model.n_states, 10)))


def _many_small(seed: int, scale: float) -> Case:
    shape = _scaled(4096, scale), 32, 4
    P, R = _dirichlet(seed, 0.1, (*shape, 32)), jax.random.uniform(jax.random.key(seed + 1), shape)
    return Case(jax.vmap(jaxdp.MDP)(P, R), 0.99, stacked=True)


def _grid_sweep(seed: int, scale: float) -> Case:
    return Case(jaxdp.to_dense(problems.slippery_grid(seed, _scaled(20, scale**0.25))), _discounts(64))


def _garnet(seed: int, scale: float) -> Case:
    return Case(problems.garnet(seed, _scaled(200_000, scale), 10), 0.999)


def _grid(seed: int, scale: float) -> Case:
    return Case(problems.slippery_grid(seed, _scaled(300, scale**0.5)), 0.999)


def _queue(seed: int, scale: float) -> Case:
    return Case(problems.queue(_scaled(20_000, scale)), 0.9999)


def de_moor(life: int, issuing: str = "fifo", form: str = "factored") -> Case:
    arguments = {"life": life, "lead_time": 2, "issuing": issuing, "waste_cost": 7.0}
    return Case(problems.perishable(**arguments, form=form), 0.99, tol=5e-5, de_moor=arguments)


def _perishable(form: str, seed: int, scale: float) -> Case:
    return de_moor(max(2, 3 + round(math.log(scale, 11))), form=form)


class Workload(NamedTuple):
    build: Callable[[int, float], Case]
    """From a seed and a scale, which multiplies the number of transitions."""
    peers: dict[str, list[Row]]
    """The settings to try, the most promising first."""
    sweeps: tuple[int, ...]
    """The same for the hand-written loop."""
    target: float | None
    """Over the fastest peer. Every workload should also be level with the loop."""


def _mpi(*ks: int) -> list[Row]:
    return [{"method": "mpi", "k": k} for k in ks]


def _mdpsolver(*sweeps: int) -> list[Row]:
    serial = {"algorithm": "mpi", "parIterLim": sweeps[0], "parallel": False}
    return [*({"algorithm": "mpi", "parIterLim": k} for k in sweeps), serial, {"algorithm": "pi"}]


def _dense_forms(candidates: list[Row]) -> list[Row]:
    """QuantEcon's state-action-pair form makes one matrix product of what is otherwise S small ones."""
    return [settings | form for settings in candidates for form in ({"pairs": True}, {})]


_PI = [{"method": "pi"}]
_MDPAX_SPARSE = [{"method": method, "max_batch_size": 2**18} for method in ("vi", "pi")]
_MDPAX_EVENTS = [
    {"method": method, "max_batch_size": n} for method, n in (("vi", 128), ("pi", 1024), ("pi", 128), ("vi", 1024))
]

WORKLOADS = {
    "dense": Workload(_dense, {"quantecon": _dense_forms(_mpi(2, 5, 10) + _PI)}, (0, 2, 5), 1.7),
    "discount_sweep": Workload(_discount_sweep, {"quantecon": _dense_forms(_mpi(5, 2, 10) + _PI)}, (0, 2, 5), 10),
    "policy_batch": Workload(_policy_batch, {"numpy": [{"method": "LU"}]}, (0, 5), 10),
    "many_small": Workload(_many_small, {"quantecon": _dense_forms(_PI) + _mpi(10, 30)}, (20, 10, 50, 0), 4),
    "grid_sweep": Workload(_grid_sweep, {"quantecon": _dense_forms(_mpi(20) + _PI) + _mpi(10, 50)}, (0, 10, 30), None),
    "garnet": Workload(
        _garnet,
        {"quantecon": _mpi(10, 5, 20, 2), "mdpsolver": _mdpsolver(10, 100), "mdpax": _MDPAX_SPARSE},
        (10, 5, 20),
        3,
    ),
    "grid": Workload(
        _grid,
        {"quantecon": _mpi(20, 10, 50) + _PI, "mdpsolver": _mdpsolver(100, 20), "mdpax": _MDPAX_SPARSE},
        (10, 20, 5, 50),
        3,
    ),
    "queue": Workload(
        _queue, {"quantecon": _PI + _mpi(1000), "mdpsolver": _mdpsolver(1000), "mdpax": _MDPAX_SPARSE}, (1000, 100), 2
    ),
    "perishable": Workload(functools.partial(_perishable, "factored"), {"mdpax": _MDPAX_EVENTS}, (0, 5, 20), 100),
    "perishable_events": Workload(functools.partial(_perishable, "events"), {"mdpax": _MDPAX_EVENTS}, (10, 5, 20), 5),
}


def build(name: str, seed: int, scale: float) -> Case:
    """A workload in float64, which stays on for the rest of the process."""
    jax.config.update("jax_enable_x64", True)
    return jax.block_until_ready(WORKLOADS[name].build(seed, scale))
