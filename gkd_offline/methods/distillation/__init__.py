"""Matching a teacher's tokens, without labels."""
