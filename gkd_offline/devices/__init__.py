"""The device: its precision, its memory, its loader workers and the CPU's fast attention."""
