"""Checked solves of the system in `equation.py`.

A solve starts with plain sweeps, which finish a well-mixed chain. What is left goes to a direct or a Krylov
method, whose steps count only if the true residual falls.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.numerics.arrays import largest, roundoff, select
from jaxdp.numerics.autodiff import transpose
from jaxdp.numerics.batching import knowing_batch, where_needed
from jaxdp.numerics.equation import ACCEPT, AIM, Equation, Map, System, Task, factor
from jaxdp.numerics.krylov import bicgstab, irregular

# Without a direct method, a solve fails if the conditioning that it met allows a larger relative error.
_WORST_ERROR = 4e-3
NO_LIMIT = 2**30


class Result(NamedTuple):
    x: Array
    gain: Array
    residual: Array
    error: Array
    """An estimate, not a bound."""
    steps: Array
    ok: Array


def _sweep(transposed: bool, batched: Any, task: Task, x: Array) -> Result:
    equation = Equation(task, transposed, batched and batched[0].system)
    limit = jnp.minimum(task.system.patience, task.max_steps)

    def unfinished(state: Result) -> Array:
        return ~state.ok & (state.steps < limit) & ~jnp.isnan(state.residual)

    def sweep(state: Result) -> Result:
        residual = equation.residual(state.x)
        size = equation.norm(residual)
        x = equation.regauge(state.x + residual)
        return state._replace(x=x, residual=size, steps=state.steps + 1, ok=equation.within(AIM, x, size))

    done = lax.while_loop(unfinished, sweep, _unsolved(x)._replace(ok=task.max_steps == 0))
    if transposed:
        # Mass in the wrong one of two barely linked regions leaves almost no residual.
        size = equation.norm(done.x)
        harmless = jnp.maximum(task.target, 1e-5 * task.system.leak * size)
        doubtful = done.ok & (done.residual + roundoff(x.dtype) * size > harmless) & (done.steps > 0)
        done = done._replace(ok=done.ok & (~doubtful | _mixes(equation, jnp.where(doubtful, done.steps + 16, 0))))
    return done._replace(gain=equation.gain(done.x), error=done.steps * done.residual)


def _mixes(equation: Equation, most: Array) -> Array:
    """Whether at most this many sweeps level an irregular vector out, by more than averaging a region would."""
    level = 1e-2 / len(equation.b) ** 0.5

    def sweep(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return equation.centre(equation.system.gamma * equation.forward(state[0])), state[1] + 1

    start = (irregular(equation.b), jnp.int32(0))
    return largest(lax.while_loop(lambda s: (largest(s[0]) > level) & (s[1] < most), sweep, start)[0]) <= level


def _unsolved(x: Array) -> Result:
    unknown = jnp.array(jnp.inf, x.dtype)
    return Result(x, jnp.zeros_like(x), unknown, unknown, jnp.int32(0), jnp.array(False))


class _Round(NamedTuple):
    x: Array
    residual: Array
    size: Array
    length: Array
    steps: Array
    finished: Array


def _refine(equation: Equation, start: Array, steps: Array, direct: Map | None) -> tuple[_Round, Array]:
    """Alternates an accelerated step with sweeps, which always contract. Both lengthen while progress is slow.

    Also returns the amplification met: how far x moved, over the residual that it started with.
    """
    n, dtype = len(start), start.dtype

    def accelerate(state: _Round, length: Array) -> Array:
        if direct:
            return direct(state.residual)
        target = jnp.maximum(equation.target, roundoff(dtype) * AIM * state.size)
        target = jnp.maximum(target, roundoff(dtype) * equation.norm(state.x))
        return bicgstab(lambda x: equation.centre(equation.apply(x)), state.residual, equation.norm, target, length)

    def one_round(state: _Round) -> _Round:
        length = jnp.minimum(state.length, equation.max_steps - state.steps)
        x = equation.regauge(state.x + accelerate(state, length))
        residual = equation.residual(x)
        size = equation.norm(residual)
        x, residual, size = select(size < state.size, (x, residual, size), state[:3])
        quick = size < state.size / 4
        sweeps = jnp.where(quick | equation.within(ACCEPT, x, size), 0, length)

        def damped_sweep(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            # Damped, because a periodic chain would otherwise go round for ever at a discount of 1.
            x = equation.regauge(pair[0] + 0.875 * pair[1])
            return x, equation.residual(x)

        x, residual = lax.fori_loop(0, sweeps, damped_sweep, (x, residual))
        size = equation.norm(residual)
        steps = state.steps + sweeps + (1 if direct else length)
        slow = ~(size < state.size / 2)
        # News crosses the chain in n sweeps, so only a longer round that gains nothing shows a stall.
        stalled = slow & (equation.within(ACCEPT, x, size) | (state.length > 2 * n + 1000))
        solved = equation.within(ACCEPT // 2 if direct else AIM, x, size)
        finished = solved | stalled | (steps >= equation.max_steps) | ~jnp.isfinite(size)
        return _Round(x, residual, size, jnp.where(quick, 1, 2) * state.length, steps, finished)

    residual = equation.residual(start)
    size = equation.norm(residual)
    solved = equation.within(ACCEPT // 2, start, size) if direct else size == 0
    first = _Round(start, residual, size, jnp.int32(8 if direct else 64), steps, solved | ~jnp.isfinite(size))
    last = lax.while_loop(lambda state: ~state.finished, one_round, first)
    return last, equation.norm(last.x - start) / jnp.where(size > 0, size, 1)


def _directly(equation: Equation, so_far: Result) -> Result:
    # Afresh, because the direct solution is accurate in slow modes that a residual cannot resolve.
    direct, start, gain = factor(equation)
    last, _ = _refine(equation, equation.regauge(start), so_far.steps + 1, direct)
    read = equation.gain(last.x)
    # The direct gain is the more accurate, unless the factors were of the wrong matrix.
    gain = read if gain is None else jnp.where(equation.within(ACCEPT, last.x, largest(gain - read)), gain, read)
    error = AIM * roundoff(start.dtype) * equation.norm(last.x)
    return Result(last.x, gain, last.size, error, last.steps, equation.within(ACCEPT, last.x, last.size))


def _by_krylov(equation: Equation, so_far: Result) -> Result:
    last, amplification = _refine(equation, so_far.x, so_far.steps, None)
    norm, ok = equation.norm(last.x), equation.within(ACCEPT, last.x, last.size)
    blur = last.size + roundoff(norm.dtype) * norm
    reached = (last.size <= equation.target) & (equation.target > 0)
    if equation.transposed:
        harmless = reached | (blur <= _WORST_ERROR * equation.system.leak * norm)
        amplification = jnp.maximum(amplification, _slowest_mode(equation, ok & ~harmless))
    error = amplification * blur
    ok &= reached | (error <= _WORST_ERROR * norm)
    return Result(last.x, equation.gain(last.x), last.size, error, last.steps, ok)


def _slowest_mode(equation: Equation, active: Array) -> Array:
    """The most that the system amplifies, by two steps of inverse iteration from an irregular vector.

    A transposed solution is so large that an error in a slow mode can leave less residual than its rounding.
    """
    zero = jnp.zeros_like(equation.b)

    def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        probe = equation.with_right_side(equation.centre(state[0] / largest(state[0])), target=1e-2)
        last, amplification = _refine(probe, zero, jnp.int32(0), None)
        solved = probe.within(ACCEPT, last.x, last.size)
        return last.x, jnp.where(solved, jnp.maximum(amplification, state[1]), jnp.inf)

    return lax.fori_loop(0, 2 * active, step, (irregular(zero), zero[0]))[1]


def _escalate(transposed: bool, so_far: Result, task: Task) -> Result:
    return (_directly if task.system.has_direct else _by_krylov)(Equation(task, transposed), so_far)


@partial(jax.jit, static_argnames="transposed")
def solve(
    system: System,
    b: Array,
    mass: Array | None = None,
    *,
    transposed: bool = False,
    target: Array | float = 0.0,
    max_steps: Array | int = NO_LIMIT,
    init: Array | None = None,
) -> Result:
    """Solves the system of `equation.py`. Not differentiable: see `inverse`.

    Args:
        system: The chain.
        b: The right side.
        mass: For a transposed solve, a vector with the same averages as the solution.
        transposed: Which of the two problems to solve.
        target: A residual that is small enough. The default goes as far as rounding allows.
        max_steps: The most sweeps and accelerated steps to take.
        init: Where the sweeps start.
    """
    mass = jnp.where(system.closed, jnp.zeros_like(b) if mass is None else mass, 0)
    size = jnp.maximum(largest(b), largest(mass) * jnp.maximum(system.leak, roundoff(b.dtype)))
    work = (size > 0) & jnp.isfinite(size) & (max_steps > 0)
    scale = jnp.where(work, size, 1)
    task = Task(
        system,
        b / scale,
        mass / scale,
        jnp.asarray(target / scale, b.dtype),
        jnp.where(work, max_steps, 0).astype(jnp.int32),
    )
    x = jnp.zeros_like(b)
    if transposed:
        # Starting with each source's mass in place keeps classes that never meet at their right totals.
        local = system.closed & (system.leak > 0)
        x = jnp.where(local, task.mass, system.project(task.mass))
    if init is not None:
        x = jnp.where(jnp.isfinite(init).all(), init / scale, x)
    result = knowing_batch(partial(_sweep, transposed), task, x) if system.patience else _unsolved(x)
    needed = ~result.ok & (result.steps < task.max_steps)
    result = where_needed(
        partial(_escalate, transposed),
        needed,
        result,
        task,
        lambda batched: system.working_bytes(batched.system),
    )
    x, gain, residual, error = (jnp.where(work, scale * part, 0 * size) for part in result[:4])
    return Result(x, gain, residual, error, result.steps, jnp.where(work, result.ok, size == 0))


def inverse(
    system: System, b: Array, mass: Array | None = None, *, transposed: bool = False, active: Array
) -> tuple[Array, Array]:
    """`solve` as a differentiable linear map, for derivative rules. Returns x and the gain, or NaN.

    Where `active` is false nothing is solved: the result is zero, or NaN if the right side holds one.
    """
    frozen = lax.stop_gradient(system)
    step = jax.linearize(system.plain_transition, jnp.zeros(b.shape, b.dtype))[1]
    if transposed:
        step = transpose(step, jnp.zeros(b.shape, b.dtype))

    def matvec(pair: Array) -> Array:
        x, gain = pair
        return jnp.stack([x - system.gamma * step(x) + frozen.project(gain), gain + frozen.project(x - gain)])

    def checked(transposed: bool, _: Any, pair: Array) -> Array:
        mass = pair[1] if transposed else None
        result = solve(frozen, pair[0], mass, transposed=transposed, max_steps=active * NO_LIMIT)
        return jnp.where(result.ok | ~active, jnp.stack([result.x, result.gain]), jnp.nan)

    right = jnp.stack([b, jnp.zeros_like(b) if mass is None else mass])
    x, gain = lax.custom_linear_solve(matvec, right, partial(checked, transposed), partial(checked, not transposed))
    return x, gain
