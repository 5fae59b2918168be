"""Numerical building blocks on arrays and callables, which know nothing of MDPs."""
