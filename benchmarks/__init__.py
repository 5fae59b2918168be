"""Benchmarks of jaxdp beside other solvers. See README.md in this folder."""
