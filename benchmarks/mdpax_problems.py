"""The workloads in mdpax's terms."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from mdpax.core.problem import Problem
from mdpax.problems import DeMoorSingleProductPerishable

from benchmarks.tables import Tables


class Successors(Problem):
    """A sparse model, in which the random event is a position in the list of successors."""

    name = "successors"

    def __init__(self, tables: Tables) -> None:
        self.next_state, self.prob, self.R = (jnp.asarray(x) for x in tables[:3])
        super().__init__()

    def _construct_state_space(self) -> Array:
        return jnp.arange(self.prob.shape[0], dtype=jnp.int32)

    def _construct_action_space(self) -> Array:
        return jnp.arange(self.prob.shape[1], dtype=jnp.int32)

    def _construct_random_event_space(self) -> Array:
        return jnp.arange(self.prob.shape[2], dtype=jnp.int32)

    def state_to_index(self, state: Array) -> Array:
        return state[0]

    def random_event_probability(self, state: Array, action: Array, event: Array) -> Array:
        return self.prob[state[0], action[0], event[0]]

    def transition(self, state: Array, action: Array, event: Array) -> tuple[Array, Array]:
        return self.next_state[state[0], action[0], event], self.R[state[0], action[0]]


def problem_of(given: Tables | dict[str, Any]) -> tuple[Problem, float]:
    """The problem and its discount. De Moor's model is mdpax's own."""
    if isinstance(given, Tables):
        return Successors(given), float(given.gamma)
    problem = DeMoorSingleProductPerishable(
        max_useful_life=given["life"],
        lead_time=given["lead_time"],
        issue_policy=given["issuing"].lower(),
        wastage_cost=given["waste_cost"],
    )
    return problem, given["gamma"]
