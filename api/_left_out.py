"""Keras's names that lamella lacks, which say so when asked for by attribute or by import."""

import sys
from functools import partial
from importlib import import_module
from typing import Any

_BACKEND_MATHS = """
    abs all any arange argmax argmin batch_dot batch_flatten binary_crossentropy cast categorical_crossentropy clip
    concatenate constant cos dot equal eval exp expand_dims flatten function gather get_value gradients greater
    int_shape l2_normalize less log max maximum mean min minimum ndim not_equal one_hot ones ones_like
    permute_dimensions pow random_normal random_uniform relu repeat reshape round set_value shape sigmoid sign sin
    softmax sqrt square squeeze stack std stop_gradient sum switch tanh tile transpose var variable zeros zeros_like
"""
_TABLE = {
    "it is of no use without pretrained weights": {"": "applications"},
    "it is tied to another framework": {
        "": "export", "layers": "FlaxLayer JaxLayer TFSMLayer TorchModuleWrapper",
    },
    "every rank holds the whole model. Use `DataParallel`": {
        "distribution": "DeviceMesh LayoutMap ModelParallel TensorLayout distribute_tensor",
    },
    "there is no quantization": {"": "quantizers"},
    "use the preprocessing layers one by one": {"utils": "FeatureSpace"},
    "there are no Fourier transforms": {
        "ops": "fft fft2 ifft2 irfft istft rfft stft", "layers": "MelSpectrogram STFTSpectrogram",
    },
    "there is no CTC": {"ops": "ctc_decode ctc_loss", "losses": "CTC ctc"},
    "it belongs to Keras 2. Use `ops`, `random`, or the methods of a variable": {"backend": _BACKEND_MATHS},
    "it belongs to Keras 2. Use `utils.image_dataset_from_directory` and the augmentation layers": {
        "preprocessing.image": "ImageDataGenerator",
    },
    "it belongs to Keras 2. Use `layers.TextVectorization`": {"preprocessing": "text"},
    "use `california_housing`": {"datasets": "boston_housing"},
    "it is Keras's private code": {"": "legacy src"},
}
REASONS = {
    ".".join(filter(None, ["lamella", namespace, name])): reason
    for reason, namespaces in _TABLE.items() for namespace, names in namespaces.items() for name in names.split()
}


def _message(name: str) -> str:
    return f"lamella leaves out keras{name.removeprefix('lamella')}: {REASONS[name]}."


def _missing_attribute(module: str, name: str) -> None:
    full = f"{module}.{name}"
    raise AttributeError(_message(full) if full in REASONS else f"module {module!r} has no attribute {name!r}")


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name in REASONS:
            raise ModuleNotFoundError(_message(name))


def install() -> None:
    for namespace in {name.rpartition(".")[0] for name in REASONS}:
        members = vars(import_module(namespace))
        members["__getattr__"] = partial(_missing_attribute, namespace)
        # `from a import b` hides the AttributeError's message, but asks the finders if `a` is a package.
        members.setdefault("__path__", [])
    sys.meta_path.append(_Finder)
