"""The primitives. Each is declared once: shape rule, evaluation, gradient and scalar expression."""

from lamella.core.primitives.collective import *
from lamella.core.primitives.elementwise import *
from lamella.core.primitives.indexing import *
from lamella.core.primitives.markers import *
from lamella.core.primitives.movement import *
from lamella.core.primitives.products import *
from lamella.core.primitives.reductions import *
