"""Mask2Former (Cheng et al., 2022) for semantic segmentation, in plain torch."""
