"""The data loader."""

import collections
import threading

import numpy as np
import pytest

import singa_lite
from singa_lite import Tensor
from singa_lite.data import DataLoader
from singa_lite.distributed.world import World
from singa_lite.errors import ArgumentError, ShapeError


class Squares:
    def __len__(self):
        return 5

    def __getitem__(self, i):
        return {"n": i, "square": np.full(2, i * i)}, float(i)


def order(loader):
    return np.concatenate(list(loader)).tolist()


@pytest.mark.parametrize("prefetch", [0, 2])
def test_examples_are_stacked_in_their_own_form(prefetch):
    loader = DataLoader(Squares(), 3, prefetch=prefetch)
    (_, first), (inputs, last) = loader
    assert len(loader) == 2 and (first.tolist(), last.tolist()) == ([0, 1, 2], [3, 4])
    assert inputs["n"].tolist() == [3, 4] and inputs["square"].tolist() == [[9, 9], [16, 16]]


def test_a_list_is_one_array_if_it_holds_numbers_and_several_if_it_holds_arrays():
    assert order(DataLoader([[1, 2], [3, 4]])) == [[1, 2], [3, 4]]
    ((images, labels),) = DataLoader([[np.zeros(3), 0], [np.ones(3), 1]])
    assert images.shape == (2, 3) and labels.tolist() == [0, 1]


def test_columns_stay_paired_and_a_memory_map_gives_plain_arrays(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(20).reshape(10, 2))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    batches = list(DataLoader((x, Tensor(np.arange(10))), 4, shuffle=True, drop_last=True))
    assert len(batches) == 2
    for rows, labels in batches:
        assert type(rows) is np.ndarray and (rows[:, 0] == 2 * labels).all()


def test_a_column_with_labels_for_its_rows_is_read_by_position():
    class Series(collections.UserList):
        """As pandas has it after a shuffle."""

        iloc = None

        def __getitem__(self, label):
            return self.data[~label]

        def __array__(self, dtype=None, copy=None):
            return np.array(self.data)

    assert order(DataLoader(Series([10, 20]), workers=0)) == [10, 20]


def test_shuffling_differs_by_epoch_and_repeats_by_seed():
    def two_epochs(**options):
        loader = DataLoader(np.arange(50), 8, shuffle=True, **options)
        return order(loader), order(loader)

    first, second = two_epochs(seed=1)
    assert first != second and sorted(first) == sorted(second) == list(range(50))
    assert two_epochs(seed=1, workers=3) == (first, second) != two_epochs(seed=2)
    runs = []
    for seed in 3, 3, 4:
        singa_lite.seed(seed)
        runs.append(two_epochs())
    assert runs[0] == runs[1] != runs[2]


def test_the_next_batch_loads_while_this_one_is_in_use_and_a_break_ends_the_thread():
    loaded = threading.Event()

    def collate(examples):
        if examples == [1]:
            loaded.set()
        return examples

    before = threading.active_count()
    for _ in DataLoader(range(100), 1, collate=collate):
        assert loaded.wait(120)
        break
    assert threading.active_count() == before


def test_an_error_in_the_data_set_reaches_the_loop():
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(range(9), 2, collate=lambda examples: 1 / (examples[0] - 4)))


def test_ranks_divide_each_batch_and_a_spare_rank_counts_for_nothing():
    loader = DataLoader(np.arange(10), 8)
    shares = [[(x.tolist(), n) for x, n in loader.shares(World(rank, 3))] for rank in range(3)]
    assert shares == [
        [([0, 1, 2], 3), ([8], 1)],
        [([3, 4, 5], 3), ([9], 1)],
        [([6, 7], 2), ([8], 0)],
    ]


def test_bad_data_is_refused():
    with pytest.raises(ShapeError, match=r"have \[3, 4\] rows"):
        DataLoader((np.zeros(3), np.zeros(4)))
    with pytest.raises(ShapeError, match="`collate`"):
        list(DataLoader([np.zeros(2), np.zeros(3)]))
    with pytest.raises(ArgumentError, match="generator lacks"):
        DataLoader(i for i in range(3))
    with pytest.raises(ArgumentError, match="not a path"):
        DataLoader("rows.csv")
    with pytest.raises(ArgumentError, match="batch_size"):
        DataLoader(np.zeros(3), 0)
