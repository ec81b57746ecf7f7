"""Finding and reading images and labels, dataset layouts, views and augmentation."""
