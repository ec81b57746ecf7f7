"""The one setting of the whole process. The commands apply it, and a Python program may."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the kernel and faulting it in again.

    It speeds up work on a CPU, and lasts for the process, which then never shrinks.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 64 << 20)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(arena_max, 1)  # Or other threads would get heaps that ignore both limits.
