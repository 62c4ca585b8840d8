"""Layer, group, L2 and local response normalization. Importing each module registers its lowering."""

from lanewise.backends.native.ops.normalization import group_norm, l2_normalize, layer_norm, local_response

__all__ = ["group_norm", "l2_normalize", "layer_norm", "local_response"]
