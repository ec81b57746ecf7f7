"""Encoders, segmentation heads and the segmenter that joins them."""
