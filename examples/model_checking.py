"""Checks a PRISM model, and then asks what a model checker cannot: which transition matters most.

It needs the extra `storm`.
"""

from pathlib import Path

import jax
import numpy as np
import stormpy

import jaxdp


def main():
    print(f"Device: {jax.devices()[0]}")
    program = stormpy.parse_prism_program(str(Path(__file__).with_name("courier.prism")))
    mdp, labels = jaxdp.from_storm(stormpy.build_model(program), rewards="minutes")

    def chance(prob):
        return jaxdp.start_value(mdp, jaxdp.solve_reach(mdp.replace(prob=prob), labels["delivered"]).value)

    best, slope = jax.jit(jax.value_and_grad(chance))(mdp.prob)
    quickest = jaxdp.start_value(mdp, jaxdp.solve_shortest_path(mdp, labels["halted"], minimize=True).value)
    # A slope times its probability is the effect of a change by a given share.
    effect = slope * mdp.prob
    state, action, outcome = np.unravel_index(effect.argmin(), effect.shape)

    print(mdp)
    print(f'Pmax [F "delivered"] = {best:.6f}')
    print(f'Rmin [F "halted"] = {quickest:.4f} minutes')
    print(
        f"The worst risk is the move from state {state} by action {action} to state "
        f"{mdp.next_state[state, action, outcome]}. A tenth less of it adds about {-effect.min() / 10:.6f}."
    )
    return {"chance": best, "minutes": quickest, "slope": slope}


if __name__ == "__main__":
    main()
