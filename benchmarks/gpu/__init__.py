"""The accelerator check: right answers, bandwidth, and speed beside textbook JAX."""
