"""The kinds of model, and the private interface through which solvers use them."""
