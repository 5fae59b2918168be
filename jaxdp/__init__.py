"""Exact dynamic programming for finite MDPs in JAX, with a bound on every answer."""

from jaxdp.analysis.simulation import Trajectory, simulate
from jaxdp.analysis.visits import occupancy, stationary_distribution
from jaxdp.bellman import (
    action_values,
    bellman_expectation,
    bellman_optimality,
    greedy,
    state_values,
    under_policy,
    uniform_policy,
)
from jaxdp.models.base import Model
from jaxdp.models.dense import MDP
from jaxdp.models.event import EventMDP
from jaxdp.models.operator import OperatorMDP
from jaxdp.models.sparse import SparseMDP
from jaxdp.solvers.average import solve_average
from jaxdp.solvers.bound import error_bound
from jaxdp.solvers.discounted import evaluate, policy_iteration, solve, value_iteration
from jaxdp.solvers.horizon import backward_induction
from jaxdp.solvers.soft import solve_soft
from jaxdp.solvers.solution import History, Solution, SolveError, Status
