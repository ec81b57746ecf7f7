"""Sliding-window inference, metrics and pictures."""
