import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gkd_offline as gkd
from gkd_offline.devices.shrinking import Shrinking


@given(st.integers(0, 70), st.integers(1, 40), st.integers(1, 40))
def test_every_row_is_done_once_in_even_passes_that_fit(count, size, room):
    activations = []

    def work(rows):
        assert not any(alive() for alive in activations), "a failed pass still holds its memory"
        held = torch.arange(count)[rows]
        activations.append(weakref.ref(held))
        if len(held) > room:
            raise torch.OutOfMemoryError
        return held.tolist()

    passes = Shrinking(size, "")
    passes.map(work, count)
    activations.clear()
    done = passes.map(work, count)
    assert len(activations) == len(done), "a size that had failed was tried again"
    assert [row for rows in done for row in rows] == list(range(count))
    assert all(len(done[0]) - 1 <= len(rows) <= size for rows in done)


def test_a_row_that_cannot_fit_names_the_cure():
    def work(rows):
        raise torch.OutOfMemoryError

    with pytest.raises(gkd.GkdError, match=r"even at a batch of 1\. Lower --size"):
        Shrinking(8, "Lower --size.").map(work, 8)
