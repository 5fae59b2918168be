"""Pictures of values, policies and solves. They need matplotlib, which is imported on first use."""

from jaxdp.plot.cells import grid, matrix
from jaxdp.plot.charts import convergence, line, plane

__all__ = ["convergence", "grid", "line", "matrix", "plane"]
