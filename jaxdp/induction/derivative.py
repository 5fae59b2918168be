"""The derivative of backward induction: a pass with no maximum or check in it, which reads what the first found."""

from functools import partial

import jax.numpy as jnp

from jaxdp.induction.horizon import Horizon, Stage, Step, Values, own_discount, rewards_of
from jaxdp.models import shortlist
from jaxdp.models.discount import Survival
from jaxdp.numerics.autodiff import Pushforward, finite, standing_for


def tangent(horizon: int, _: Horizon, steps: Step, aux: tuple, push: Pushforward) -> Step:
    def again(problem: Horizon) -> Step:
        end = problem.at_the_end()._replace(dead=None)
        known = problem.given.rewards, steps, *aux
        return problem.timeline.scan(problem.stage, partial(_step_again, problem), end, known, horizon, reverse=True)[1]

    return push(again)


def _step_again(
    problem: Horizon, later: Values, stage: Stage, survival: Survival | None, known: tuple
) -> tuple[Values, Step]:
    """The same results, which are looked up, so that only their derivatives are computed."""
    (now, backup, _, own), (rewards, step, actions, dead) = stage, known
    (gamma, _), survival, _ = own_discount(problem.discount, survival)
    if now.shortlist:
        now = shortlist.narrow(now.whole._with(_survival=survival), actions[:, None])
        actions, survival = jnp.zeros_like(actions), None
    if step.log_policy is not None and backup.risk_neutral:
        # It shows which actions are available, so the rewards need not be computed for that.
        now = now._replace(R=standing_for(now.R, step.log_policy))
    now, future, mass = problem.with_future(now, backup, survival, gamma * later.centred, step.mass)
    q = rewards_of(now, rewards) + future
    q = q if dead is None else jnp.where(dead[:, None], 0, q)
    value, log_policy = backup.choose_again(q, actions, step.log_policy)
    advantage = step.advantage
    if advantage is not None:
        advantage = standing_for(jnp.where(advantage == -jnp.inf, 0, q - value[:, None]), advantage)
    centred = standing_for(value if own is None else value + own, step.centred)
    offset = standing_for(gamma * later.offset, finite(step.offset))
    return Values(centred, offset, None), Step(centred, offset, advantage, log_policy, mass)
