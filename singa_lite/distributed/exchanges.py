"""Averaging one step's gradients over the ranks. This runs on real arrays, in host calls."""

import math
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from singa_lite import backend, dtypes
from singa_lite.autograd import Tensor
from singa_lite.backend import Array, NumpyArray, Shape, Spec
from singa_lite.cpu.lowering.layout import filters_last
from singa_lite.cpu.runtime.recycler import recycler
from singa_lite.distributed.world import World
from singa_lite.errors import DistributedError


def _travel_order(x: Tensor) -> Shape:
    """Filters travel in the order in which graph mode stores them, so no copy has to transpose."""
    return filters_last(x.ndim) if x.ndim > 2 else tuple(range(x.ndim))


def outbound(x: Tensor) -> Array:
    return backend.transpose(x.array, axes=_travel_order(x))


def inbound(array: Array, like: Tensor) -> Tensor:
    order = _travel_order(like)
    return Tensor.wrap(backend.transpose(array, axes=tuple(map(order.index, range(like.ndim)))))


class Bucket:
    """Parameters whose gradients travel together, end to end in one flat array."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = tuple(parameters)
        self.shapes = [tuple(p.shape[axis] for axis in _travel_order(p)) for p in parameters]
        self.dtype = dtypes.promote(dtypes.float32, *{p.dtype for p in parameters})
        self.ends = np.cumsum([p.size for p in parameters])

    def parts(self, flat: NumpyArray) -> list[NumpyArray]:
        return [x.reshape(shape) for x, shape in zip(np.split(flat, self.ends[:-1]), self.shapes)]

    def packed(self, arrays: Sequence[NumpyArray | None], factor: float) -> NumpyArray:
        """The arrays times `factor`, with zeros for a None."""
        flat = recycler.allocate(int(self.ends[-1]) * self.dtype.itemsize).view(self.dtype)
        for part, array in zip(self.parts(flat), arrays):
            np.multiply(0 if array is None else array, factor, out=part, dtype=self.dtype)
        return flat


def buckets_of(parameters: Sequence[Tensor], threshold: int) -> Iterator[Bucket]:
    """Last parameter first, as backward finishes them, closing a bucket at `threshold` elements."""
    members, size = [], 0
    for parameter in reversed(parameters):
        members.append(parameter)
        size += parameter.size
        if size >= threshold or parameter is parameters[0]:
            yield Bucket(members)
            members, size = [], 0


class Exchange:
    """Each step calls `begin`, then `send` for every bucket in order, then `finish`."""

    def __init__(self, world: World, buckets: Sequence[Bucket]) -> None:
        self.world, self.buckets = world, buckets
        layout = [type(self).__name__, *[(bucket.shapes, bucket.dtype) for bucket in buckets]]
        self.layout = zlib.crc32(repr(layout).encode())

    def begin(self) -> tuple[()]:
        layouts, weights = zip(*self.world.gather((self.layout, self.world.weight)))
        if len(set(layouts)) > 1:
            raise DistributedError(
                "The ranks are not training the same parameters. If only some ranks use a layer, "
                "create it on all of them with compile, and give the optimizer to the model's "
                "set_optimizer or list the parameters in `params=`."
            )
        self.share = self.world.weight / sum(weights)
        self.sent: list[NumpyArray] = []
        return ()

    def send(self, *gradients: NumpyArray | None) -> tuple[()]:
        self.sent.append(self.start(self.buckets[len(self.sent)], gradients))
        return ()

    def finish(self, present: Sequence[bool]) -> list[NumpyArray]:
        """How many ranks had a gradient for each parameter, and then the averages."""
        counts = np.array(present, np.int32)
        self.world.start_sum(counts)
        self.world.wait()
        totals, self.sent = self.totals(), []
        return [counts, *[x for b, flat in zip(self.buckets, totals) for x in b.parts(flat)]]

    def returns(self) -> list[Spec]:
        """The shapes and dtypes of what `finish` gives."""
        averages = [Spec(shape, bucket.dtype) for bucket in self.buckets for shape in bucket.shapes]
        return [Spec((len(averages),), dtypes.int32), *averages]

    def start(self, bucket: Bucket, gradients: Sequence[NumpyArray | None]) -> NumpyArray:
        flat = bucket.packed(gradients, self.share)
        self.world.start_sum(flat)
        return flat

    def totals(self) -> list[NumpyArray]:
        return [flat.astype(b.dtype, copy=False) for b, flat in zip(self.buckets, self.sent)]


class HalfExchange(Exchange):
    """Sends float16, after clipping each element to `limit`."""

    def __init__(self, world: World, buckets: Sequence[Bucket], limit: float) -> None:
        super().__init__(world, buckets)
        self.limit = limit

    def start(self, bucket: Bucket, gradients: Sequence[NumpyArray | None]) -> NumpyArray:
        clipped = bucket.packed(gradients, 1).clip(-self.limit, self.limit)
        flat = np.asarray(clipped * self.share, np.float16)
        self.world.start_sum(flat)
        return flat


class SparseExchange(Exchange):
    """Sends the largest `amount` of each bucket or, without `top`, all that reach `amount`.

    What is held back waits in `residuals`, if given, and joins the next step's gradient.
    """

    def __init__(
        self,
        world: World,
        buckets: Sequence[Bucket],
        amount: float,
        top: bool,
        residuals: dict[Tensor, NumpyArray] | None,
    ) -> None:
        super().__init__(world, buckets)
        self.amount, self.top, self.residuals = amount, top, residuals

    def start(self, bucket: Bucket, gradients: Sequence[NumpyArray | None]) -> NumpyArray:
        flat = bucket.packed(gradients, self.share * self.world.size)
        if self.residuals is not None:
            flat += bucket.packed([self.residuals.get(p) for p in bucket.parameters], 1)
            self.residuals.update(zip(bucket.parameters, bucket.parts(flat)))
        if self.top:
            held_back = flat.size - math.ceil(self.amount * flat.size)
            chosen = np.argpartition(np.abs(flat), held_back)[held_back:]
        else:
            chosen = np.flatnonzero(~(np.abs(flat) < self.amount))  # A NaN must not stay hidden.
        entries = np.empty(len(chosen), [("at", np.min_scalar_type(flat.size)), ("x", flat.dtype)])
        entries["at"], entries["x"] = chosen, flat[chosen] / self.world.size
        flat[chosen] = 0
        return entries

    def totals(self) -> list[NumpyArray]:
        totals = [np.zeros(bucket.ends[-1], bucket.dtype) for bucket in self.buckets]
        for sent in self.world.gather(self.sent):
            for total, entries in zip(totals, sent):
                total[entries["at"]] += entries["x"]
        return totals
