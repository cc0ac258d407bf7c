"""Operations on images, with Keras's names."""

from lamella.core.ops.image import affine_transform, extract_patches, resize

__all__ = ["affine_transform", "extract_patches", "resize"]
