"""Exact dynamic programming for finite MDPs in JAX, with a bound on every answer."""

from jaxdp import plot, problems, risk
from jaxdp.analysis.error_bound import error_bound
from jaxdp.analysis.occupancy import occupancy
from jaxdp.analysis.simulation import Trajectory, simulate
from jaxdp.analysis.start import start_value
from jaxdp.analysis.stationary import stationary_distribution
from jaxdp.bellman import (
    action_values,
    bellman_expectation,
    bellman_optimality,
    greedy,
    state_values,
    under_policy,
    uniform_policy,
)
from jaxdp.convert.dynamics import from_dynamics
from jaxdp.convert.exploring import from_step
from jaxdp.convert.frame import to_frame
from jaxdp.convert.gymnasium import from_gymnasium
from jaxdp.convert.kinds import to_dense, to_sparse
from jaxdp.convert.matrices import from_scipy
from jaxdp.convert.quantecon import from_quantecon
from jaxdp.convert.rates import from_rates
from jaxdp.convert.storm import from_storm
from jaxdp.convert.toolbox import from_toolbox
from jaxdp.convert.transitions import from_transitions
from jaxdp.criteria.average import solve_average
from jaxdp.criteria.discounted import evaluate, policy_iteration, solve, value_iteration
from jaxdp.criteria.horizon import backward_induction
from jaxdp.criteria.reach import solve_reach, solve_shortest_path
from jaxdp.criteria.soft import solve_soft
from jaxdp.models.base import Model
from jaxdp.models.dense import MDP
from jaxdp.models.event import EventMDP
from jaxdp.models.grid import GridMDP
from jaxdp.models.operator import OperatorMDP
from jaxdp.models.placement import shard
from jaxdp.models.ragged import RaggedMDP
from jaxdp.models.space import Markov, Space
from jaxdp.models.sparse import SparseMDP
from jaxdp.problems.processes import rouwenhorst, tauchen
from jaxdp.solvers.solution import History, Solution, SolveError, Status

__all__ = [
    "MDP",
    "EventMDP",
    "GridMDP",
    "History",
    "Markov",
    "Model",
    "OperatorMDP",
    "RaggedMDP",
    "Solution",
    "SolveError",
    "Space",
    "SparseMDP",
    "Status",
    "Trajectory",
    "action_values",
    "backward_induction",
    "bellman_expectation",
    "bellman_optimality",
    "error_bound",
    "evaluate",
    "from_dynamics",
    "from_gymnasium",
    "from_quantecon",
    "from_rates",
    "from_scipy",
    "from_step",
    "from_storm",
    "from_toolbox",
    "from_transitions",
    "greedy",
    "occupancy",
    "plot",
    "policy_iteration",
    "problems",
    "risk",
    "rouwenhorst",
    "shard",
    "simulate",
    "solve",
    "solve_average",
    "solve_reach",
    "solve_shortest_path",
    "solve_soft",
    "start_value",
    "state_values",
    "stationary_distribution",
    "tauchen",
    "to_dense",
    "to_frame",
    "to_sparse",
    "under_policy",
    "uniform_policy",
    "value_iteration",
]
