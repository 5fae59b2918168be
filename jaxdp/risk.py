"""Risk measures, for the keyword `risk`. Each replaces the mean of X = reward + gamma v(s') over a pair's outcomes.

They apply at each step, so the value is a nested measure. In particular, nested CVaR is not the CVaR of the return.
"""

from jaxdp.backups.entropic import Entropic
from jaxdp.backups.tails import CVaR, L1Ball

__all__ = ["CVaR", "Entropic", "L1Ball"]
