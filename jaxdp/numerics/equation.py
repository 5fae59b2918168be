"""The system (I - gamma P) x = b and its transpose, for a Markov chain P.

Near a discount of 1, a chain that never ends makes x huge and nearly constant, and rounding hides the
differences that matter. So x is found in two parts, x = centred + gain / (1 - gamma):

    (I - gamma P) centred + gain = b,    E centred = 0,    E gain = gain,

where E averages over the states (over each class, if the system has several) and is zero for a chain that
ends. This stays well posed at a discount of 1. The transposed problem is (I - gamma P^T) y = b with the
total mass E y given.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.numerics.arrays import largest, roundoff
from jaxdp.numerics.autodiff import transpose
from jaxdp.numerics.batching import in_64_bits

Map = Callable[[Array], Array]

# In units of roundoff times the solution's size: the residual aimed for, and the most that rounding explains.
AIM = 8
ACCEPT = 64


class System(Protocol):
    """A pytree that describes a chain and its discount."""

    @property
    def gamma(self) -> Array: ...
    @property
    def leak(self) -> Array: ...
    @property
    def closed(self) -> Array: ...
    @property
    def patience(self) -> int: ...
    @property
    def has_direct(self) -> bool: ...
    @property
    def direct_holds(self) -> Array | bool: ...
    @property
    def has_precise_change(self) -> bool: ...
    def precise_change(self, x: Array, transposed: bool) -> Array: ...
    def transition(self, batched: Any = None) -> Map: ...
    def plain_transition(self, x: Array) -> Array: ...
    def project(self, x: Array) -> Array: ...
    @property
    def undiscounted(self) -> bool: ...
    def stopped_at(self, states: Array) -> "System": ...
    def factor(self, leak: Array) -> Map: ...
    def heaviest(self, mass: Array) -> Array: ...
    def working_bytes(self, batched: Any) -> int: ...


class Task(NamedTuple):
    system: System
    b: Array
    mass: Array
    target: Array
    max_error: Array
    max_steps: Array


def least_leak(dtype: Any) -> float:
    """The smallest 1 - gamma at which a chain that never ends can be factored to any use."""
    return 16 * roundoff(dtype)


class Equation:
    """One direction of the centred system, as operations on a single vector."""

    def __init__(self, task: Task, transposed: bool, batched: Any = None) -> None:
        self.system, self.b, self.mass, self.target, self.max_error, self.max_steps = task
        self.transposed = transposed
        self.forward = self.system.transition(batched)
        self.step = transpose(self.forward, self.b) if transposed else self.forward

    def with_right_side(self, b: Array, target: Array | float) -> "Equation":
        """The same system for another b, with no mass."""
        other = copy.copy(self)
        other.b, other.mass, other.target = b, jnp.zeros_like(b), jnp.asarray(target, b.dtype)
        return other

    def untransposed(self) -> "Equation":
        other = copy.copy(self)
        other.transposed, other.step = False, self.forward
        return other

    def norm(self, x: Array) -> Array:
        """The norm in which sweeps contract."""
        return jnp.sum(jnp.abs(x)) if self.transposed else largest(x)

    def centre(self, x: Array) -> Array:
        return x - self.system.project(x)

    def apply(self, x: Array) -> Array:
        return self.system.gamma * (x - self.step(x)) + self.system.leak * x

    def residual(self, x: Array) -> Array:
        return self.centre(self.b - self.apply(x))

    def precise_residual(self, b: Array, x: Array) -> tuple[Array, Array]:
        """The residual for a right side, free of the rounding of x's size if the system can, and its average."""
        if self.system.has_precise_change:
            return in_64_bits(functools.partial(_precise_residual, self.transposed), self.system, b, x)
        residual = b - self.apply(x)
        return self.centre(residual), self.system.project(residual)

    def regauge(self, x: Array) -> Array:
        """Restores E x. Missing mass goes where the mass is, which keeps zeros and adds little residual."""
        if not self.transposed:
            return self.centre(x)
        weight = self.system.project(jnp.abs(x))
        share = jnp.where(weight > 0, jnp.abs(x) / weight, 1)
        return x + share * self.system.project(self.mass - x)

    def source(self, leak: Array) -> Array:
        """The right side whose plain solution at this leak is the one sought."""
        if not self.transposed:
            return self.b
        shift = self.system.project(leak * self.mass - self.b)
        noise = AIM * roundoff(self.b.dtype) * self.system.project(jnp.abs(self.b))
        return self.b + jnp.where(jnp.abs(shift) > noise, shift, 0)

    def within(self, units: Array | int, x: Array, residual: Array) -> Array:
        noise = units * roundoff(x.dtype) * (self.norm(x) + self.norm(self.b))
        return (residual <= jnp.maximum(self.target, noise)) & (noise < jnp.inf)

    def gain(self, x: Array) -> Array:
        """Every state gives the gain. Those with least to round weigh most: an absorbing one is exact."""
        if self.transposed:
            return jnp.zeros_like(x)
        weight = 1 / (jnp.abs(self.b) + jnp.abs(x - self.step(x)) + roundoff(x.dtype) ** 2)
        total = self.system.project(weight)
        return self.system.project(weight * (self.b - self.apply(x))) / jnp.where(total > 0, total, 1)


def _precise_residual(transposed: bool, system: System, b: Array, x: Array) -> tuple[Array, Array]:
    wide = x.astype(jnp.float64)
    residual = b + system.gamma * system.precise_change(wide, transposed) - system.leak * wide
    mean = system.project(residual)
    return (residual - mean).astype(x.dtype), mean.astype(x.dtype)


def _pinned(equation: Equation) -> Callable[[Array], tuple[Array, Array]]:
    """The direct solve at a discount of 1, where the plain system is singular.

    The chain is stopped at the state that it visits most. The gain is the reward of a round trip from there
    over the trip's length, and the centred part is what is earned beyond the gain until it gets there.
    """
    system, ones = equation.system, jnp.ones_like(equation.b)
    leak = jnp.array(roundoff(ones.dtype) ** 2, ones.dtype)
    home = system.closed & system.heaviest(transpose(system.factor(leak), ones)(ones))
    until_home = system.stopped_at(home).factor(leak)

    def trips(b: Array) -> tuple[Array, Array]:
        x = until_home(jnp.where(home, 0, b))
        return x, system.project(jnp.where(home, b + equation.forward(x), 0))

    time, trip = trips(ones)
    # A state that never gets home is in another class, so no one gain fits.
    time = jnp.where(time.max() * leak < 1e-3, time, jnp.nan)

    def solve(b: Array) -> tuple[Array, Array]:
        x, reward = trips(b)
        gain = reward / jnp.where(trip > 0, trip, 1)
        return x - gain * time, gain

    return solve


def factor(equation: Equation) -> tuple[Map, Array, Array | None]:
    """Returns the direct solve for a residual, its solution of the whole problem, and the gain if forward."""
    system, zero = equation.system, jnp.zeros_like(equation.b)
    if system.undiscounted:
        leak, solve = system.leak, _pinned(equation)
    else:
        leak = jnp.where(system.closed, jnp.maximum(system.leak, least_leak(zero.dtype)), system.leak)
        plain = system.factor(leak)

        def solve(b: Array) -> tuple[Array, Array]:
            x = plain(b)
            return x, leak * system.project(x)

    if not equation.transposed:
        return lambda b: solve(b)[0], *solve(equation.b)
    back = jax.vjp(solve, zero)[1]
    mass = equation.mass if system.undiscounted else zero
    return lambda b: back((b, zero))[0], back((equation.source(leak), mass))[0], None
