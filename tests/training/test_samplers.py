import numpy as np
import pytest

import singa_lite
from singa_lite.data import DataLoader, WeightedRandomSampler, random_stream
from singa_lite.distributed.world import ALONE
from singa_lite.errors import ArgumentError, BoundsError

ROWS = np.arange(4)


class Noise:
    def __len__(self):
        return 12

    def __getitem__(self, row):
        return random_stream().random()


def epoch(loader):
    return np.concatenate(list(loader))


def test_rows_come_in_proportion_to_their_weights():
    loader = DataLoader(ROWS, 3000, sampler=WeightedRandomSampler([1, 0, 3, 4], 8000), seed=0)
    assert len(loader) == 3
    np.testing.assert_allclose(np.bincount(epoch(loader)), [1000, 0, 3000, 4000], rtol=0.1)
    distinct = WeightedRandomSampler([1, 0, 3, 400], 3, replacement=False)
    assert sorted(epoch(DataLoader(ROWS, sampler=distinct))) == [0, 2, 3]
    assert epoch(DataLoader(ROWS, 2, sampler=[3, 3, 0])).tolist() == [3, 3, 0]


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize(
    "order", [{}, {"shuffle": True}, {"sampler": WeightedRandomSampler([1] * 12)}]
)
def test_draws_repeat_under_a_seed_with_any_number_of_workers(order, seed):
    def loader(workers, shared_seed):
        singa_lite.seed(shared_seed if seed else 0)
        return DataLoader((Noise(), np.arange(12)), 2, workers=workers, seed=seed, **order)

    def two_epochs(loader):
        return np.array([list(loader), list(loader)])

    want = two_epochs(loader(0, 1))
    assert len(np.unique(want[:, :, 0])) == 24
    for workers in 1, 4:
        np.testing.assert_array_equal(two_epochs(loader(workers, 2)), want)
    resumed = [batch for batch, _ in loader(2, 3).shares(ALONE, skipped=4)]
    np.testing.assert_array_equal(resumed, want[0, 4:])


def test_another_seed_gives_other_draws():
    draws = []
    for seed in 0, 1:
        singa_lite.seed(seed)
        draws += [*epoch(DataLoader(Noise())), *epoch(DataLoader(Noise(), seed=seed))]
    assert len(set(draws)) == 48


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ArgumentError, lambda: WeightedRandomSampler([1, -1])),
        (ArgumentError, lambda: WeightedRandomSampler([1, 0], replacement=False)),
        (ArgumentError, lambda: DataLoader(ROWS, sampler=WeightedRandomSampler([1, 2], 4))),
        (ArgumentError, lambda: DataLoader(ROWS, shuffle=True, sampler=[0])),
        (ArgumentError, lambda: epoch(DataLoader(ROWS, sampler=[[0, 1]]))),
        (BoundsError, lambda: epoch(DataLoader(ROWS, sampler=[-1]))),
    ],
)
def test_bad_samplers_are_refused(error, call):
    with pytest.raises(error):
        call()
