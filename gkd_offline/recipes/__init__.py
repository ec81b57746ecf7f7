"""Pipelines and grids of stages, from YAML."""
