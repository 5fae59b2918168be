"""The solvers. Each criterion is a thin file over one engine: sweeps, then Newton steps, then derivatives."""
