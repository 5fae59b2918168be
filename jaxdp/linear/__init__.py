"""The linear system of a policy's chain, I - gamma P, and its solvers."""
