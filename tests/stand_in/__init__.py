"""A stand-in for a GPU, so that the CUDA branches run on any machine. docs/gpu.md says what it can and cannot show."""
