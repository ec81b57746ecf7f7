"""Learning from labels, and from a teacher beside them."""
