"""Models with named states, and their tables as plain loops fill them."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np

import jaxdp

Z = np.array([[0.7, 0.3, 0.0], [0.2, 0.5, 0.3], [0.1, 0.1, 0.8]])
Y = np.array([[0.9, 0.1], [0.4, 0.6]])


def firm_step(params, state, action, event, xp=jnp):
    """Two interpolated axes, one of uneven integers, two Markov ones, and a reward that is NaN where it is masked."""
    spent = state["cash"] * state["demand"] + 0.31 - 0.53 * action["invest"] - 0.11 * action["hire"]
    cash = xp.clip(params["keep"] * state["cash"] + 0.47 * action["invest"] * (event["luck"] + 0.21), 0, 2)
    brand = xp.clip(0.83 * state["brand"] + 0.13 * action["hire"] - 0.19 * state["rate"], -1, 1)
    staff = xp.where(action["hire"] == 2, 5, xp.where(action["hire"] == 1, state["staff"], 0))
    reward = params["price"] * xp.log(spent) + brand * event["luck"] - 0.02 * state["staff"] * state["rate"]
    prob = xp.where(event["luck"] == 1, 1 - params["risk"], params["risk"] / 2)
    # An unavailable action may lead anywhere.
    after = {"cash": xp.where(spent > 0, cash, xp.nan), "brand": brand, "staff": xp.where(spent > 0, staff, 3)}
    return after, prob, xp.where(spent > 0, reward, -xp.inf)


def firm(n_investments, x=0.0):
    """360 states. With 32 investments it is taken by shortlists, and with 2 by tables. `x` moves everything."""
    states = {
        "cash": np.array([0, 0.3, 0.8, 1.5, 2]) + x * np.array([0, 1, -1, 0.5, 0]),
        "demand": (np.array([1.2, 0.6, 0.9]) + x, Z + x * np.array([[1, -1, 0], [0, 1, -1], [-1, 0, 1]])),
        "brand": np.array([-1, -0.2, 0.1, 1]),
        "staff": np.array([0, 2, 5]),
        "rate": (np.array([1, 2]), Y + x * np.array([[-1, 1], [1, -1]])),
    }
    actions = {"invest": np.linspace(0, 1.7, n_investments) * (1 + x), "hire": 3}
    params = {"keep": 0.71 + x, "price": 0.4 - x, "risk": 0.3 + x}
    return firm_step, params, states, actions, {"luck": 3}


def saver_step(params, state, action, xp=jnp):
    c = params["R"] * state["wealth"] + state["income"] - action["saving"]
    return {"wealth": action["saving"]}, xp.where(c > 0, -(c**-0.5), -xp.inf)


def saver(n_points, x=0.0):
    """The next state depends on the action alone. From 105 points it is taken by shortlists."""
    wealth = np.linspace(0, 4, n_points) ** 1.1 * (1 + x)
    states = {"wealth": wealth, "income": (np.array([0.2, 0.7, 1.5]) + x, Z)}
    return saver_step, {"R": 1.03 + x}, states, {"saving": wealth}, None


def space(axes):
    return axes and jaxdp.Space(**{name: jaxdp.Markov(*x) if isinstance(x, tuple) else x for name, x in axes.items()})


def build(description, **keywords):
    step, params, states, actions, events = description
    return jaxdp.GridMDP(step, params, states=space(states), actions=space(actions), events=space(events), **keywords)


def points(axes):
    levels = (x[0] if isinstance(x, tuple) else np.arange(x) if isinstance(x, int) else x for x in axes.values())
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*levels)]


@functools.cache
def tables(model, size, x=0.0):
    """P[S, A, S] and R[S, A]. The step is called for each state and event, on all the actions."""
    step, params, states, actions, events = model(size, x)
    listed = points(actions)
    every_action = {name: np.array([action[name] for action in listed]) for name in actions}
    P, R = (
        np.zeros((len(points(states)), len(listed), len(points(states)))),
        np.zeros((len(points(states)), len(listed))),
    )
    for s, state in enumerate(points(states)):
        for event in points(events) if events else [None]:
            with np.errstate(all="ignore"):
                after, *prob, reward = step(params, state, every_action, *[event] * bool(events), xp=np)
            row = np.where(reward > -np.inf, prob[0] if events else 1, 0)[:, None]
            R[s] += (prob[0] if events else 1) * reward
            for name, axis in states.items():
                if isinstance(axis, tuple):
                    weights = axis[1][list(axis[0]).index(state[name])][None]
                else:
                    value = np.nan_to_num(np.broadcast_to(after[name], len(listed)))
                    weights = np.stack([np.interp(value, axis, unit) for unit in np.eye(len(axis))], axis=1)
                row = (row[:, :, None] * weights[:, None, :]).reshape(len(listed), -1)
            P[s] += row
    return P, R


def queue_step(params, state, action, event, xp=jnp):
    """Of 70 events, a third move each way. With few actions, the chain has a band."""
    up, down = 0.3 + 0.1 * state["load"], 0.1 + params["effort"] * action["servers"]
    move = event["coin"] % 3 - 1
    prob = xp.where(move == 1, up / 23, xp.where(move == 0, (1 - up - down) / 23, down / 24))
    return {"length": xp.clip(state["length"] + move, 0, 199)}, prob, -0.01 * state["length"] - action["servers"] ** 2


def queue(n_actions, x=0.0):
    states = {"length": np.arange(200), "load": (np.array([0, 1]), Y)}
    return queue_step, {"effort": 0.4 + x}, states, {"servers": np.linspace(0, 1, n_actions)}, {"coin": 70}
