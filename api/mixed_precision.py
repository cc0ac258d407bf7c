"""Other names for `config`'s dtype policy. There are no mixed policies."""

from lamella.config import dtype_policy as global_policy, set_dtype_policy as set_global_policy

__all__ = ["global_policy", "set_global_policy"]
