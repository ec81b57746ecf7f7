"""What Mask2Former predicts."""

from typing import NamedTuple

from torch import Tensor


class MaskPrediction(NamedTuple):
    """Masks stay factored: training needs few of the L x Q masks in full, and inference only the last Q."""

    classes: Tensor
    """(B, L, Q, K + 1) logits. The last class is "no object"."""
    embeddings: Tensor
    """(B, L, Q, C)"""
    features: Tensor
    """(B, C, h, w)"""

    def masks(self, layer: int = -1) -> Tensor:
        """(B, Q, h, w) logits."""
        return (self.embeddings[:, layer] @ self.features.flatten(2)).unflatten(-1, self.features.shape[2:])
