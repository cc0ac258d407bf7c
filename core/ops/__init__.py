"""The public operations: plain compositions of primitives, with Keras's names and signatures."""

from lamella.core.ops.arithmetic import *
from lamella.core.ops.attention import *
from lamella.core.ops.branches import *
from lamella.core.ops.complex import *
from lamella.core.ops.convolution import *
from lamella.core.ops.creation import *
from lamella.core.ops.einstein import *
from lamella.core.ops.entropy import *
from lamella.core.ops.folds import *
from lamella.core.ops.geometry import *
from lamella.core.ops.hmm import *
from lamella.core.ops.indexing import *
from lamella.core.ops.lattice import *
from lamella.core.ops.loops import *
from lamella.core.ops.nn import *
from lamella.core.ops.norms import *
from lamella.core.ops.pooling import *
from lamella.core.ops.products import *
from lamella.core.ops.ragged import *
from lamella.core.ops.reductions import *
from lamella.core.ops.scatter import *
from lamella.core.ops.shapes import *
from lamella.core.ops.signals import *
from lamella.core.ops.sparse import *
from lamella.core.ops.statistics import *
