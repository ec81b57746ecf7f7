# Small enough to build and distil on a CPU.
size: 168
patch: 14
views: 4
codec: compact
