"""Filling a cache: the one place where a teacher and a cache meet."""
