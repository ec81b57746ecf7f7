"""Named cache specs, as YAML files."""
