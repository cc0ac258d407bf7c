"""The tensor engine. It knows nothing of layers."""

from lamella.core import ops as ops
