"""The training loop that both trainers share, and what feeds it."""
