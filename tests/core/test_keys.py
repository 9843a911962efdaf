import pytest
import torch
from scipy import stats

from minmax.keys import Key

LIKE = torch.zeros((), dtype=torch.float64)


def generate_splitmix64():
    """Yield the outputs of the sequential generator, from state 0."""
    state = 0
    while True:
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def test_draws_are_splitmix64():
    outputs = [bits for bits, _ in zip(generate_splitmix64(), range(50), strict=False)]
    assert outputs[0] == 0xE220A8397B1DCDAF
    assert Key(1).uniform(50, like=LIKE).tolist() == [bits % 2**24 / 2**24 for bits in outputs]
    assert Key(1).sample_rows(50, torch.arange(1000)).tolist() == [bits % 2**62 % 1000 for bits in outputs]


def test_sampling_is_stateless():
    key, before = Key(3).fold(1), torch.get_rng_state()
    assert torch.equal(key.normal(3, 5, like=LIKE), key.normal(3, 5, like=LIKE))
    assert torch.equal(torch.get_rng_state(), before)


def test_folds_are_distinct():
    states = {Key(seed).fold(t).fold(i).state for seed in range(20) for t in range(-2, 48) for i in range(10)}
    assert len(states) == 20 * 50 * 10


@pytest.mark.parametrize(("draw", "distribution"), [("uniform", "uniform"), ("normal", "norm")])
def test_distribution(draw, distribution):
    one_stream = getattr(Key(0).fold(0), draw)(100_001, like=LIKE)
    many_streams = torch.stack([getattr(Key(seed).fold(0), draw)(like=LIKE) for seed in range(2000)])
    assert stats.kstest(one_stream, distribution).pvalue > 1e-4
    assert stats.kstest(many_streams, distribution).pvalue > 1e-4


def test_choice_is_uniform():
    assert stats.chisquare(Key(0).fold(0).sample_rows(70_000, torch.arange(7)).bincount()).pvalue > 1e-4


def test_streams_are_uncorrelated():
    n = 40_000
    keys = [Key(0).fold(0), Key(0).fold(1), Key(1).fold(0), Key(0).fold(0).fold(0)]
    halves = torch.cat([key.normal(2, n, like=LIKE) for key in keys])
    for rows in (halves, halves**2):
        assert (rows.corrcoef() - torch.eye(8)).abs().max() < 5 / n**0.5


def test_traced_keys_differ_by_run_and_by_iteration():
    def sample_uniform(seed, t):
        return float(Key.from_tensors(torch.tensor(seed), torch.tensor(t)).fold(0).uniform(like=LIKE))

    assert len({sample_uniform(seed, t) for seed in range(4) for t in range(4)}) == 16


def test_fold_keeps_released_streams():
    states = [Key(seed).fold(index).state for seed, index in [(0, 0), (3, -1), (2**63 - 1, 5)]]
    assert states == [-3365469872472007617, -5705214835891037892, 78269044093438588]


def test_fold_agrees_for_integer_and_tensor_index():
    indices = torch.arange(-50, 50)
    assert Key(7).fold(indices).state.tolist() == [Key(7).fold(index).state for index in indices.tolist()]
