"""Segmentation heads, each with its layers, its loss and its scores."""
