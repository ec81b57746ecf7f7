"""Distillation and segmentation losses."""
