"""L-BFGS. The loss and its gradient are one compiled program, and the rest is NumPy in float64."""

from singe.optim.lbfgs.minimizer import LBFGS, LBFGSResult

__all__ = ["LBFGS", "LBFGSResult"]
