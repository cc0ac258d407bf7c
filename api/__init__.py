__version__ = "0.1.0"
from lamella.core import ops
from lamella.core.compiler.function import jit
from lamella.core.graph.autodiff import *
