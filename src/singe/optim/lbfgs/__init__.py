"""L-BFGS. The loss and its gradient run on the model's device, and the rest on the host."""

from singe.optim.lbfgs.minimizer import LBFGS, LBFGSResult

__all__ = ["LBFGS", "LBFGSResult"]
