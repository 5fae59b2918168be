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

    def program(self) -> tuple[Any, tuple]:
        """The jitted default solver, and its arguments."""
        swept = np.ndim(self.gamma) > 0
        arguments = self.model, self.gamma if swept else None, self.policy, self.tol
        return _program(None if swept else self.gamma, self.stacked, self.batched), arguments

    def solve(self) -> jaxdp.Solution:
        program, arguments = self.program()
        return jax.block_until_ready(program(*arguments))

    def tables(self) -> Tables:
        model = self.model
        if self.de_moor:
            model = jaxdp.to_sparse(problems.perishable(**self.de_moor, form="events"))
        if isinstance(model, jaxdp.MDP):
            return Tables(None, model.P, model.R, self.gamma, self.policy)
        return Tables(model.next_state, model.prob, model.R, self.gamma, self.policy)


@functools.cache
def _program(fixed_gamma: float | None, stacked: bool, batched: bool) -> Any:
    """A single discount stays a Python float, as it would in a user's function."""

    def one(model: jaxdp.Model, gamma: Array | None, policy: Array | None, tol: Array) -> jaxdp.Solution:
        discount = fixed_gamma if gamma is None else gamma
        if policy is None:
            return jaxdp.solve(model, discount, tol=tol)
        return jaxdp.evaluate(model, policy, discount, tol=tol)

    return jax.jit(jax.vmap(one, in_axes=(0 if stacked else None, 0, 0, None)) if batched else one)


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
    target: float | None
    memory_target: float | None = None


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
    "dense": Workload(_dense, {"quantecon": _dense_forms(_mpi(2, 5, 10) + _PI)}, 2),
    "discount_sweep": Workload(_discount_sweep, {"quantecon": _dense_forms(_mpi(5, 2, 10) + _PI)}, 5, 500e6),
    "policy_batch": Workload(_policy_batch, {"numpy": [{"method": "LU"}]}, 5, 500e6),
    "many_small": Workload(_many_small, {"quantecon": _dense_forms(_PI) + _mpi(10, 30)}, 3),
    "grid_sweep": Workload(_grid_sweep, {"quantecon": _dense_forms(_mpi(20) + _PI) + _mpi(10, 50)}, None),
    "garnet": Workload(
        _garnet,
        {"quantecon": _mpi(10, 5, 20, 2), "mdpsolver": _mdpsolver(10, 100), "mdpax": _MDPAX_SPARSE},
        3,
    ),
    "grid": Workload(
        _grid,
        {"quantecon": _mpi(20, 10, 50) + _PI, "mdpsolver": _mdpsolver(100, 20), "mdpax": _MDPAX_SPARSE},
        2,
    ),
    "queue": Workload(
        _queue, {"quantecon": _PI + _mpi(1000), "mdpsolver": _mdpsolver(1000), "mdpax": _MDPAX_SPARSE}, 1.5
    ),
    "perishable": Workload(functools.partial(_perishable, "factored"), {"mdpax": _MDPAX_EVENTS}, 100),
    "perishable_events": Workload(functools.partial(_perishable, "events"), {"mdpax": _MDPAX_EVENTS}, 5),
}


def build(name: str, seed: int, scale: float) -> Case:
    """A workload in float64, which stays on for the rest of the process."""
    jax.config.update("jax_enable_x64", True)
    return jax.block_until_ready(WORKLOADS[name].build(seed, scale))
