"""What `fit` runs: distillation and segmentation."""
