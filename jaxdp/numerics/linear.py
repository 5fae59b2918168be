"""Checked solves of the system in `equation.py`.

A solve starts with plain sweeps, which finish a well-mixed chain. What is left goes to a direct or a Krylov
method.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.numerics.arrays import largest, roundoff, shapes_of
from jaxdp.numerics.autodiff import transpose
from jaxdp.numerics.batching import knowing_batch, where_needed
from jaxdp.numerics.equation import ACCEPT, AIM, Equation, Map, System, Task, factor
from jaxdp.numerics.krylov import irregular
from jaxdp.numerics.refinement import amplification, refine

NO_LIMIT = 2**30


def worst_error(dtype: Any) -> float:
    """The relative error at which a checked solve fails: about half of the dtype's digits."""
    return 1e-3 if dtype == jnp.float32 else 1e-8


class Result(NamedTuple):
    x: Array
    gain: Array
    residual: Array
    error: Array
    """An estimate, not a bound."""
    steps: Array
    ok: Array


def _sweep(transposed: bool, checked: bool, batched: Any, task: Task, x: Array) -> Result:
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
    done = done._replace(gain=equation.gain(done.x), error=done.steps * done.residual)
    if not checked:
        return done
    size, worst, swept = _size(equation, done.x), worst_error(x.dtype), done.steps > 0
    # An error that sets one of two barely linked regions against the other leaves almost no residual.
    harmless = jnp.maximum(task.target, worst / 16 * task.system.leak * size)
    doubtful = done.ok & (done.residual + roundoff(x.dtype) * size > harmless) & swept
    return done._replace(ok=done.ok & (~doubtful | _mixes(equation, jnp.where(doubtful, done.steps + 16, 0))))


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


def _start(equation: Equation, so_far: Result) -> tuple[Map | None, Array, Array | None]:
    """The direct solve if there is one, where to start, and the gain if the direct solve gives it."""
    if not equation.system.has_direct:
        return None, so_far.x, None
    # Afresh, because the direct solution is accurate in slow modes that a residual cannot resolve.
    direct, start, gain = factor(equation)
    return direct, jnp.where(equation.system.direct_holds, equation.regauge(start), so_far.x), gain


def _gain(equation: Equation, x: Array, read: Array, direct: Array | None) -> Array:
    """The direct gain is more accurate than one `read` from x, unless the factors were of the wrong matrix."""
    if direct is None:
        return read
    return jnp.where(equation.system.direct_holds & equation.within(ACCEPT, x, largest(direct - read)), direct, read)


def _in_one_go(equation: Equation, so_far: Result) -> Result:
    """Goes on until the residual is rounding. That is enough for a dense direct solve, and for a Newton step."""
    direct, start, gain = _start(equation, so_far)
    last, _ = refine(equation, start, so_far.steps + 1, direct)
    gain = _gain(equation, last.x, equation.gain(last.x), gain)
    error = AIM * roundoff(start.dtype) * equation.norm(last.x)
    return Result(last.x, gain, last.size, error, last.steps, equation.within(ACCEPT, last.x, last.size))


class _Corrected(NamedTuple):
    result: Result
    residual: Array
    mean: Array
    """What was taken out to centre the residual."""
    rounds: Array
    done: Array


def _by_corrections(equation: Equation, so_far: Result) -> Result:
    """Solves for the correction that an accurate residual calls for, until the error that is left is acceptable.

    That error is at most the correction's own residual times the system's amplification, which is 1 / (1 - gamma) or
    else measured. A direct solve needs no such account, since it is accurate however slow the chain.
    """
    system, dtype = equation.system, so_far.x.dtype
    u, worst = roundoff(dtype), worst_error(dtype)
    direct, start, direct_gain = _start(equation, so_far)
    holds, precise = jnp.asarray(system.direct_holds), system.has_precise_change
    # Corrections can meet a large amplification if each gains digits. Without them it must be small.
    known = system.leak > ACCEPT * u / (1 if precise else worst)
    amplified = jnp.where(known, 1 / system.leak, amplification(equation, ~holds & ~known))
    zero = jnp.zeros_like(start)

    def acceptable(x: Array) -> Array:
        return jnp.where(equation.max_error < jnp.inf, equation.max_error, worst * _size(equation, x))

    def one_round(state: _Corrected) -> _Corrected:
        before = state.result
        # The first round, and every direct one, goes as far as the rounding of x. Later ones must go beyond it.
        target = jnp.where(holds, ACCEPT // 2, AIM) * u * (equation.norm(before.x) + equation.norm(equation.b))
        beyond = acceptable(before.x) / 16 / amplified
        target = jnp.where(
            holds | (state.rounds == 0), jnp.maximum(target, equation.target / 2), jnp.minimum(target, beyond)
        )
        correction = equation.with_right_side(state.residual, target)
        last, met = refine(correction, zero, before.steps, direct)
        x = equation.regauge(before.x + last.x)

        sides, tries = jnp.stack([equation.b, state.residual]), jnp.stack([x, last.x])
        (residual, left), (mean, _) = lax.map(lambda pair: equation.precise_residual(*pair), (sides, tries))
        size, norm = equation.norm(residual), equation.norm(x)
        blur = equation.norm(left) + u * (equation.norm(state.residual) if precise else norm)
        error = AIM * u * norm + jnp.where(holds, 0, jnp.maximum(amplified, met) * blur)
        ok = jnp.where(holds, equation.within(ACCEPT, x, size), error <= acceptable(x))
        ok |= (size <= equation.target) & (equation.target > 0)
        gaining = (error < before.error / 2) | (size < before.residual / 2)
        done = ok | ~gaining | ~jnp.isfinite(error) | (last.steps >= equation.max_steps)

        gain = jnp.where(state.rounds == 0, equation.gain(x), state.mean + correction.gain(last.x))
        gain = zero if equation.transposed else _gain(equation, x, gain, direct_gain)
        return _Corrected(Result(x, gain, size, error, last.steps, ok), residual, mean, state.rounds + 1, done)

    start = equation.regauge(start)
    first = _unsolved(start)._replace(steps=so_far.steps)
    state = _Corrected(first, *equation.precise_residual(equation.b, start), jnp.int32(0), jnp.array(False))
    return lax.while_loop(lambda state: ~state.done, one_round, state).result


def _size(equation: Equation, x: Array) -> Array:
    """What the error is measured against. The centred part is nothing where the right side is constant."""
    return jnp.maximum(equation.norm(x), equation.norm(equation.b) / 2)


def _escalate(transposed: bool, checked: bool, so_far: Result, task: Task) -> Result:
    method = _by_corrections if checked and task.system.direct_holds is not True else _in_one_go
    return method(Equation(task, transposed), so_far)


@partial(jax.jit, static_argnames=("transposed", "checked"))
def solve(
    system: System,
    b: Array,
    mass: Array | None = None,
    *,
    transposed: bool = False,
    checked: bool = True,
    target: Array | float = 0.0,
    max_error: Array | float = jnp.inf,
    max_steps: Array | int = NO_LIMIT,
    init: Array | None = None,
) -> Result:
    """Solves the system of `equation.py`. Not differentiable: see `inverse`.

    Args:
        system: The chain.
        b: The right side.
        mass: For a transposed solve, a vector with the same averages as the solution.
        transposed: Which of the two problems to solve.
        checked: Whether `ok` must mean an error within `worst_error`, not only a small residual.
        target: A residual that is small enough. The default goes as far as rounding allows.
        max_error: The error to accept, in place of what `worst_error` allows.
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
        # Only its averages count. Where large entries cancel, taking them anew at each step would add new rounding.
        system.project(mass / scale),
        jnp.asarray(target / scale, b.dtype),
        jnp.asarray(max_error / scale, b.dtype),
        jnp.where(work, max_steps, 0).astype(jnp.int32),
    )
    x = jnp.zeros_like(b)
    if transposed:
        # Starting with each source's mass in place keeps classes that never meet at their right totals.
        local = system.closed & (system.leak > 0)
        x = jnp.where(local, mass / scale, task.mass)
    if init is not None:
        x = jnp.where(jnp.isfinite(init).all(), init / scale, x)
    result = knowing_batch(partial(_sweep, transposed, checked), task, x) if system.patience else _unsolved(x)
    needed = ~result.ok & (result.steps < task.max_steps)
    shapes = shapes_of(system)
    escalate = partial(_escalate, transposed, checked)
    result = where_needed(escalate, needed, result, task, lambda batched: shapes.working_bytes(batched.system))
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
