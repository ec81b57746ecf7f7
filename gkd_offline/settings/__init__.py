"""Typed settings of every command. Nothing here imports torch, so `--help` stays fast."""
