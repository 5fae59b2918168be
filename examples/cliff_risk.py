"""A walk along a cliff, in gusts that blow towards it. The more the walker fears them, the further inland the route.

CVaR applies at each step: the walker plans as if only the worst share `alpha` of the gusts could come, every time.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp

ROWS, COLUMNS, FALL, GAMMA = 6, 12, -30.0, 0.98
GUSTS = np.array([0.975, 0.02, 0.004, 0.001])  # The chance of being blown 0 to 3 rows.
ALPHAS = np.array([1, 0.5, 0.12, 0.06])
MOVES = np.array([[-1, 0], [0, 1], [1, 0], [0, -1]])
START, GOAL = (ROWS - 1) * COLUMNS, ROWS * COLUMNS - 1


def step(_, state, action, gust):
    """The cliff is the bottom row, between the start and the goal. The first and last columns are sheltered."""
    row, column = jnp.clip(
        jnp.array(divmod(state, COLUMNS)) + jnp.asarray(MOVES)[action], 0, np.array([ROWS, COLUMNS]) - 1
    )
    exposed = (column > 0) & (column < COLUMNS - 1)
    row += gust * exposed
    falls = exposed & (row >= ROWS - 1)
    return jnp.where(falls, START, row * COLUMNS + column), jnp.asarray(GUSTS)[gust], jnp.where(falls, FALL, -1.0)


def route(policy):
    """The cells that are visited on a calm day."""
    cells = [START]
    while cells[-1] != GOAL and len(cells) < ROWS * COLUMNS:
        cells.append(cells[-1] + MOVES[policy[cells[-1]]] @ [COLUMNS, 1])
    return np.divmod(cells, COLUMNS)


def main(plot=None):
    print(f"Device: {jax.devices()[0]}")
    S = ROWS * COLUMNS
    mdp = jaxdp.EventMDP(step, None, n_states=S, n_actions=4, n_events=len(GUSTS), terminal=np.arange(S) == GOAL)

    solutions = jax.vmap(lambda alpha: jaxdp.solve(mdp, GAMMA, risk=jaxdp.risk.CVaR(alpha)))(ALPHAS)
    routes = [route(policy) for policy in np.asarray(solutions.policy)]
    inland = [int(ROWS - 1 - rows.min()) for rows, _ in routes]
    print(f"{solutions}\n\nalpha    value   rows from the cliff")
    for alpha, value, rows in zip(ALPHAS, solutions.value[:, START], inland, strict=True):
        print(f"{alpha:5.2f} {value:8.2f} {rows:21}")

    if plot:
        from matplotlib import pyplot

        figure, axes = pyplot.subplots(2, 2, figsize=(11, 5.5), layout="constrained")
        cliff = (np.arange(S) > START) & (np.arange(S) < GOAL)
        for ax, alpha, solution, (rows, columns) in zip(axes.flat, ALPHAS, solutions, routes, strict=True):
            jaxdp.plot.grid(solution, (ROWS, COLUMNS), walls=cliff, fmt="", ax=ax)
            ax.plot(columns, rows, color="tab:orange", linewidth=3)
            ax.set_title(f"CVaR of the worst {alpha:.0%}")
        figure.savefig(plot)
    return {"solutions": solutions, "inland": inland}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="save the values and the routes as a picture")
    main(**vars(parser.parse_args()))
