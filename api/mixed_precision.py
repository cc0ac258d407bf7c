"""Computing in 16-bit floats, with weights in float32."""

from lamella.core.precision import DTypePolicy, global_policy, set_global_policy
from lamella.optim.scaling import LossScaleOptimizer

Policy, dtype_policy, set_dtype_policy = DTypePolicy, global_policy, set_global_policy

__all__ = [
    "DTypePolicy", "LossScaleOptimizer", "Policy", "dtype_policy", "global_policy", "set_dtype_policy",
    "set_global_policy",
]
