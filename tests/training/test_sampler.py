from hypothesis import given
from hypothesis import strategies as st

from gkd_offline.training.sampler import Sampler


@given(st.integers(1, 40), st.integers(1, 4), st.integers(0, 9), st.integers(1, 5), st.integers(0, 99))
def test_each_sample_comes_once_an_epoch_however_the_batch_is_split(size, processes, extra, most, seed):
    batch = processes + extra
    steps = range(-(-3 * size // batch))
    parts = [
        part for rank in range(processes) for part in Sampler(size, batch, seed, rank, processes).stream(steps, most)
    ]
    assert all(1 <= len(part) <= most for part in parts)
    draws = sorted((draw for part in parts for draw in part), key=lambda draw: draw.position)
    assert draws == [draw for step in steps for draw in Sampler(size, batch, seed).share(step)]
    for epoch in range(3):
        assert sorted(draw.sample for draw in draws[epoch * size : (epoch + 1) * size]) == list(range(size))


def test_epochs_and_seeds_have_their_own_orders():
    orders = {tuple(draw.sample for draw in Sampler(30, 30, seed).share(epoch)) for seed in (0, 1) for epoch in (0, 1)}
    assert len(orders) == 4
