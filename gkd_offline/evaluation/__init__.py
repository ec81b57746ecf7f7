"""Inference on whole images and in windows, with its metrics, its cost and its pictures."""
