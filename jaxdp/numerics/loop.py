"""The one loop under every method, and the control flow that is built on it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxdp.numerics.arrays import select
from jaxdp.plan import Stride

State = TypeVar("State")
Result = TypeVar("Result")


def iterate(step: Callable[[State], State], state: State, until: Callable[[State], Array]) -> State:
    """Takes steps from `state` until the condition holds, which may be at once."""
    return lax.while_loop(lambda state: ~until(state), step, _varying_with(until(state), state))


def iterate_in_strides(
    step: Callable[[State], State], state: State, until: Callable[[State], Array], stride: int
) -> State:
    """`iterate`, with the same result. An accelerator waits for the host only once in `stride` steps."""
    step = jax.jit(step)  # Traced once for both platforms.

    def several(state: State) -> State:
        return lax.fori_loop(0, stride, lambda _, state: select(until(state), state, step(state)), state)

    return iterate(partial(lax.platform_dependent, cpu=step, default=several), state, until)


def _varying_with(flag: Array, state: State) -> State:
    """Under `vmap`, gives every leaf the flag's batch axis. The compiler removes the rest.

    JAX would find out which leaves vary by batching the step again and again, and each time every loop inside it.
    """
    return jax.tree.map(lambda x: lax.select(flag, x, x), state)


def length(stride: Stride) -> Array | int:
    """The number for the platform that the program is compiled for, which the compiler sees as a constant."""
    if stride.cpu == stride.accelerator:
        return stride.cpu
    return lax.platform_dependent(cpu=lambda: np.int32(stride.cpu), default=lambda: np.int32(stride.accelerator))


def when(needed: Array, step: Callable[[State], State], state: State) -> State:
    """One step if it is `needed`. Unlike `lax.cond`, this skips the step under `vmap` too, if no member needs it."""
    return lax.cond(in_any_member(needed), lambda: select(needed, step(state), state), lambda: state)


@custom_vmap
def in_any_member(flag: Array) -> Array:
    """The flag, or under `vmap` whether it is set for any member."""
    return flag


in_any_member.def_vmap(lambda _, __, flags: (in_any_member(flags.any()), False))


def fixed_point(update: Callable[[Array], Array], flags: Array, active: Array) -> Array:
    """Applies a monotone update to a boolean array until it stops changing. Does nothing unless `active`."""

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        new = update(state[0])
        return new, (new != state[0]).any()

    return iterate(step, (flags, active), until=lambda state: ~state[1])[0]


def in_turn(run: Callable[[State], Result], steps: Sequence[Callable[[State, Result], State]], state: State) -> State:
    """`state = step(state, run(state))` for each of the steps, with `run` traced and compiled only once."""
    return lax.fori_loop(0, len(steps), lambda turn, state: lax.switch(turn, steps, state, run(state)), state)
