"""Rust (1987): maximum likelihood for bus engine replacement, with standard errors from exact scores.

The data are counts for group 4: 37 GMC A5308 buses of 1975, over 4,292 bus-months. They were collected by
John Rust from Harold Zurcher's records at the Madison Metropolitan Bus Company, and are redistributed by
OpenSourceEconomics (MIT licence, Copyright (c) 2019 OpenSourceEconomics). The published figures are from J.
Rust (1987), Optimal Replacement of GMC Bus Engines: An Empirical Model of Harold Zurcher, Econometrica 55(5),
999-1033, Tables VIII and IX.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp

# Months in which the engine was kept or replaced, by miles since the last replacement, in bins of 5,000.
# fmt: off
KEEP = [
    101, 105, 115, 123, 121, 121, 103, 97, 98, 99, 96, 98, 93, 102, 84, 92, 92, 91,
    83, 79, 68, 74, 73, 72, 64, 68, 62, 64, 55, 54, 57, 49, 49, 54, 54, 50,
    52, 51, 50, 51, 57, 59, 47, 52, 48, 46, 45, 49, 47, 47, 44, 49, 40, 44,
    35, 35, 36, 29, 34, 26, 26, 26, 23, 23, 22, 21, 13, 15, 17, 16, 7, 5,
    3, 2, 2, 2, 2, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
]
REPLACE = [
    0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
    0, 0, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0, 1, 0, 0, 1, 1, 1,
    0, 0, 0, 0, 0, 1, 2, 0, 1, 0, 0, 1, 0, 1, 1, 2, 2, 1,
    3, 0, 1, 2, 1, 1, 1, 0, 0, 0, 1, 1, 1, 0, 0, 0, 1, 0,
    1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
]
# fmt: on
# Months that added 0, 1 and 2 bins. As in the paper, the month after a replacement counts from bin 1.
INCREMENTS = [1682, 2555, 55]
COUNTS = np.array(KEEP + REPLACE + INCREMENTS)

PUBLISHED = {
    "RC": (10.075, 1.582),
    "theta11": (2.293, 0.639),
    "theta30": (0.3919, 0.0075),
    "theta31": (0.5953, 0.0075),
}


def log_probabilities(theta):
    """The log-probability of each thing counted in COUNTS."""
    increments = jnp.append(theta[2:], 1 - theta[2:].sum())
    solution = jaxdp.solve_soft(jaxdp.problems.bus_engine(theta[0], theta[1], increments), 0.9999)
    return jnp.concatenate([solution.log_policy.T.ravel(), jnp.log(increments)])


@jax.jit
def scores(theta):
    """The derivatives of the log-probabilities, and those themselves. This is the only program compiled."""
    return jax.jacfwd(lambda theta: (log_probabilities(theta),) * 2, has_aux=True)(theta)


def fit(theta):
    """BHHH: Newton's method with the outer product of the scores in place of the Hessian."""
    score, log_p = jax.device_get(scores(theta))
    for _ in range(200):
        information, gradient = score.T @ (COUNTS[:, None] * score), COUNTS @ score
        step = np.linalg.solve(information, gradient)
        if gradient @ step < 1e-9:
            # The counts do not pair each choice with its increment, so the outer product lacks their cross
            # terms. Those have mean 0, but can move the last digit of a standard error.
            return theta, np.sqrt(np.diag(np.linalg.inv(information))), log_p
        for length in 0.5 ** np.arange(30):
            trial = theta + length * step
            new_score, new_log_p = jax.device_get(scores(trial))
            if COUNTS @ new_log_p > COUNTS @ log_p:  # Parameters that make no model give NaN, and fail this.
                break
        theta, score, log_p = trial, new_score, new_log_p
    raise RuntimeError("The likelihood did not reach a maximum.")


def main(plot=None):
    print(f"Device: {jax.devices()[0]}")
    with jax.enable_x64(True):
        theta, errors, log_p = fit(np.array([5.0, 1.0, 1 / 3, 1 / 3]))

    print(f"\n{'':14} {'estimate':>9} {'(s.e.)':>8}   {'published':>9} {'(s.e.)':>8}")
    for (name, (value, error)), ours, our_error in zip(PUBLISHED.items(), theta, errors, strict=True):
        digits = 3 if value > 1 else 4
        cells = [f"{x:9.{digits}f} {f'({e:.{digits}f})':>8}" for x, e in ((ours, our_error), (value, error))]
        print(f"{name:14} {'   '.join(cells)}")
    print(f"log-likelihood {COUNTS @ log_p:9.3f} {'':8}   {-3304.155:9.3f}")

    if plot:
        miles = 5 * np.arange(90)
        ax = jaxdp.plot.line(
            np.exp(log_p[90:180]), miles, xlabel="thousands of miles", ylabel="P(replace)", label="fitted"
        )
        replaced, kept = (np.reshape(counts[:80], (-1, 10)).sum(1) for counts in (REPLACE, KEEP))
        ax.plot(miles[:80].reshape(-1, 10).mean(1), replaced / (replaced + kept), "o", label="observed")
        ax.legend()
        ax.figure.savefig(plot, bbox_inches="tight")
    return {
        "theta": theta,
        "errors": errors,
        "log_likelihood": COUNTS @ log_p,
        "choice": COUNTS[:-3] @ log_p[:-3],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Rust (1987): maximum likelihood for bus engine replacement.")
    parser.add_argument("--plot", metavar="FILE", help="save the fitted replacement rate as a picture")
    main(**vars(parser.parse_args()))
