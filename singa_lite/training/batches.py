"""The forms in which `fit`, `evaluate` and `predict` take data."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from numbers import Number
from typing import Any

import numpy as np

from singa_lite.data import DataLoader, count_rows, leaves, map_leaves
from singa_lite.distributed.world import World
from singa_lite.errors import ArgumentError
from singa_lite.layer import Layer

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def columns_of(model: Layer, x: Any, y: Any) -> Any:
    """`x` and `y` as one data set, or None if `x` is an iterable of ready batches."""
    if isinstance(x, list) and x and all(map(_is_array, x)):
        if len(x) > 1 and _takes(model.forward, len(x)):
            x = tuple(x)
        elif len(x) == 1 and y is not None and len(x[0]) == len(_arrays(y)):
            x = x[0]
    if y is not None:
        if isinstance(x, DataLoader | Iterator):
            raise ArgumentError("Batches bring their own targets, so leave out `y`.")
        return _arrays(x), _arrays(y)
    if isinstance(x, tuple | Mapping) or _is_array(x) or _holds_numbers(x):
        return _arrays(x)
    return None if isinstance(x, Iterable) else x


def batches_of(x: Any, columns: Any, batch_size: int, shuffle: bool = False) -> Iterable[Any]:
    if columns is None:
        return x  # type: ignore[no-any-return]
    # Rows that are in memory come faster than a thread could hand them over.
    in_memory = all(type(column) is np.ndarray for column in leaves(columns))
    return DataLoader(columns, batch_size, shuffle, prefetch=0 if in_memory else 2)


def split_off(columns: Any, fraction: float) -> tuple[Any, Any]:
    """The first rows, and the last `fraction` of them."""
    if columns is None or not all(map(_is_array, leaves(columns))):
        raise ArgumentError("validation_split needs arrays. Give validation_data instead.")
    count = count_rows(columns)
    cut = count - round(count * fraction)
    if not 0 < cut < count:
        raise ArgumentError(f"A validation_split of {fraction} leaves one part of {count} empty.")
    return map_leaves(lambda x: x[:cut], columns), map_leaves(lambda x: x[cut:], columns)


def shares_of(batches: Iterable[Any], world: World) -> Iterator[tuple[Any, int]]:
    """This rank's part of each batch, and how many examples that stands for."""
    if isinstance(batches, DataLoader) and (batches.shard or world.size == 1):
        return ((_batch(batch), weight) for batch, weight in batches.shares(world))
    divided_already = isinstance(batches, DataLoader)
    return (_share(_batch(batch), World() if divided_already else world) for batch in batches)


def _share(batch: Any, world: World) -> tuple[Any, int]:
    count = next((len(x) for x in leaves(batch) if _is_array(x) and x.ndim), 1)
    if world.size == 1:
        return batch, count
    rows, weight = world.share(count)
    return map_leaves(lambda x: x[rows] if np.shape(x)[:1] == (count,) else x, batch), weight


def count_batches(batches: Iterable[Any]) -> int | None:
    return len(batches) if isinstance(batches, Sized) else None


def arguments_of(inputs: Any) -> Arguments:
    """A tuple goes by position and a dict by name."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return inputs if isinstance(inputs, tuple) else (inputs,), {}


def split_target(batch: Any) -> tuple[Any, Any]:
    """The inputs, and the target, which is the batch's last item."""
    if not isinstance(batch, tuple) or len(batch) < 2:
        raise ArgumentError(
            "A loss or a metric needs targets. Give `y`, or batches of the form (inputs, target)."
        )
    return batch[0] if len(batch) == 2 else batch[:-1], batch[-1]


def without_target(model: Layer, batch: Any) -> Any:
    """The inputs of a batch that may or may not end with a target."""
    if not isinstance(batch, tuple) or len(batch) == 1:
        return batch[0] if isinstance(batch, tuple) else batch
    if isinstance(batch[0], tuple | Mapping) or not _takes(model.forward, len(batch)):
        return split_target(batch)[0]
    if not _takes(model.forward, len(batch) - 1):
        return batch
    if _takes(model.forward, 1000):  # It takes *args, and so checks the count itself.
        return split_target(batch)[0]
    raise ArgumentError(
        f"The last of a batch's {len(batch)} items could be an input or a target. Give batches of "
        "the form ((inputs, ...), target), ((inputs, ...),) or {name: input}."
    )


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__")


def _holds_numbers(value: Any) -> bool:
    """Whether it is a list, or nested lists, of numbers."""
    if not isinstance(value, list):
        return False
    return not value or isinstance(value[0], Number) or _holds_numbers(value[0])


def _arrays(nested: Any) -> Any:
    def convert(x: Any) -> Any:
        return np.asanyarray(x) if _is_array(x) or isinstance(x, list | range) else x

    return map_leaves(convert, nested)


def _batch(value: Any) -> Any:
    """A batch as tuples and dicts of NumPy arrays. PyTorch's loaders, for one, give lists."""
    if isinstance(value, Mapping):
        return {name: _batch(item) for name, item in value.items()}
    if _is_array(value) or _holds_numbers(value):
        return np.asarray(value)
    return tuple(map(_batch, value)) if isinstance(value, list | tuple) else value
