"""Averaging one step's gradients over the ranks. This runs on real arrays, in host calls."""

import math
import sys
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from singa_lite import backend, dtypes
from singa_lite.autograd import Tensor
from singa_lite.backend import Array, NumpyArray, Shape, Spec
from singa_lite.distributed.world import World
from singa_lite.errors import DistributedError

Arrays = Sequence[NumpyArray | None]


def _travel_order(x: Tensor) -> Shape:
    """A filter travels as (*window, in, out), as convolutions read it, so no copy transposes."""
    return (*range(2, x.ndim), 1, 0) if x.ndim > 2 else tuple(range(x.ndim))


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
        self.specs = [Spec(shape, self.dtype) for shape in self.shapes]
        self.ends = np.cumsum([p.size for p in parameters])
        self.release()

    def release(self) -> None:
        """Give up the memory that it keeps for packing."""
        self._memory: NumpyArray = np.empty(0, self.dtype)

    def parts(self, flat: NumpyArray) -> list[NumpyArray]:
        return [x.reshape(shape) for x, shape in zip(np.split(flat, self.ends[:-1]), self.shapes)]

    def packed(self, arrays: Arrays, factor: float) -> NumpyArray:
        """The arrays times `factor`, with zeros for a None."""
        # Fresh pages cost more than the packing, so the last memory serves again once it is free.
        is_in_use = sys.getrefcount(self._memory) > 2  # The attribute and the argument.
        if is_in_use or not self._memory.size:
            self._memory = np.empty(self.ends[-1], self.dtype)
        flat = self._memory[:]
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
    """Each step calls `begin`, then `send` for every bucket in order, then `finish`.

    One object serves every step, since graph mode knows a host call by its bound method. So what
    may change from step to step arrives as arrays.
    """

    def __init__(self, world: World, buckets: Sequence[Bucket]) -> None:
        self.world, self.buckets = world, buckets
        self.parameters = [p for bucket in buckets for p in bucket.parameters]
        layout = [type(self).__name__, *[(bucket.shapes, bucket.dtype) for bucket in buckets]]
        self.layout = zlib.crc32(repr(layout).encode())

    def begin(self, weight: NumpyArray | None, setting: NumpyArray | None) -> list[NumpyArray]:
        """From how much this rank's gradients count, it gives how much all ranks' do.

        The later calls take that, which also holds them after this one in a plan.
        """
        # A rank that was left with no examples repeats another's, which must not count twice.
        own = self.world.weight if weight is None or not self.world.weight else float(weight)
        layouts, weights = zip(*self.world.gather((self.layout, own)))
        if len(set(layouts)) > 1:
            raise DistributedError(
                "The ranks are not training the same parameters. If only some ranks use a layer, "
                "create it on all of them with compile, and give the optimizer to the model's "
                "set_optimizer or list the parameters in `params=`."
            )
        self.total_weight = sum(weights)
        self.share = own / (self.total_weight or 1)
        self.setting = math.inf if setting is None else float(setting)
        self.sent: list[NumpyArray] = []
        self.present: list[bool] = []
        return [np.array(self.total_weight, np.float64)]

    def send(self, begun: NumpyArray, *arrays: NumpyArray | None) -> Sequence[NumpyArray]:
        """Takes the bucket's gradients, with None for one that this rank lacks.

        What earlier steps held back may follow them, and then it gives what is held back now.
        """
        bucket = self.buckets[len(self.sent)]
        gradients, held_back = arrays[: len(bucket.shapes)], arrays[len(bucket.shapes) :]
        self.present += [gradient is not None for gradient in gradients]
        return self.start(bucket, gradients, held_back)

    def finish(self, begun: NumpyArray) -> list[NumpyArray]:
        """How many ranks had a gradient for each parameter, and then the averages."""
        counts = np.array(self.present, np.int32)
        self.world.start_sum(counts)
        self.world.wait()
        totals, self.sent = self.totals(), []
        averages = [x for bucket, flat in zip(self.buckets, totals) for x in bucket.parts(flat)]
        return [counts, *averages]

    def returns(self) -> list[Spec]:
        """The shapes and dtypes of what `finish` gives."""
        averages = [spec for bucket in self.buckets for spec in bucket.specs]
        return [Spec((len(averages),), dtypes.int32), *averages]

    def start(self, bucket: Bucket, gradients: Arrays, held_back: Arrays) -> Sequence[NumpyArray]:
        self.start_sum(bucket.packed(gradients, self.share))
        return ()

    def start_sum(self, flat: NumpyArray) -> None:
        self.sent.append(flat)
        self.world.start_sum(flat)

    def totals(self) -> list[NumpyArray]:
        return [flat.astype(b.dtype, copy=False) for b, flat in zip(self.buckets, self.sent)]


class HalfExchange(Exchange):
    """Sends float16, after clipping each element to the `setting`."""

    def start(self, bucket: Bucket, gradients: Arrays, held_back: Arrays) -> Sequence[NumpyArray]:
        clipped = bucket.packed(gradients, 1).clip(-self.setting, self.setting)
        self.start_sum(np.asarray(clipped * self.share, np.float16))
        return ()


class SparseExchange(Exchange):
    """Sends the elements that reach the `setting`, and holds back the rest."""

    def chosen(self, flat: NumpyArray) -> NumpyArray:
        return np.flatnonzero(~(np.abs(flat) < self.setting))  # A NaN must not stay hidden.

    def start(self, bucket: Bucket, gradients: Arrays, held_back: Arrays) -> Sequence[NumpyArray]:
        flat = bucket.packed(gradients, self.share * self.world.size)
        for part, earlier in zip(bucket.parts(flat), held_back):
            part += earlier
        # A step with no real label moves nothing, so what it sent would be lost.
        chosen = self.chosen(flat) if self.total_weight else np.zeros(0, int)
        entries = np.empty(len(chosen), [("at", np.min_scalar_type(flat.size)), ("x", flat.dtype)])
        entries["at"], entries["x"] = chosen, flat[chosen] / self.world.size
        flat[chosen] = 0
        self.sent.append(entries)
        return bucket.parts(flat) if held_back else ()

    def totals(self) -> list[NumpyArray]:
        totals = [np.zeros(bucket.ends[-1], bucket.dtype) for bucket in self.buckets]
        for sent in self.world.gather(self.sent):
            for total, entries in zip(totals, sent):
                total[entries["at"]] += entries["x"]
        return totals


class TopExchange(SparseExchange):
    """Sends each bucket's largest elements. The `setting` is their fraction."""

    def chosen(self, flat: NumpyArray) -> NumpyArray:
        held_back = flat.size - math.ceil(self.setting * flat.size)
        return np.argpartition(np.abs(flat), held_back)[held_back:]


class WeightExchange(Exchange):
    """Averages the weights themselves, one bucket at a time."""

    def average_one(self, turn: NumpyArray, *weights: NumpyArray) -> list[NumpyArray]:
        """All the weights, of which those in the bucket `turn` have been averaged."""
        values, bucket = dict(zip(self.parameters, weights)), self.buckets[int(turn)]
        exchange = Exchange(self.world, [bucket])
        (begun,) = exchange.begin(None, None)
        exchange.send(begun, *[values[p] for p in bucket.parameters])
        values.update(zip(bucket.parameters, exchange.finish(begun)[1:]))
        return [x.astype(p.dtype) for p, x in values.items()]
