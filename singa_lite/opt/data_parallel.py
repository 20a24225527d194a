"""Data-parallel training over MPI."""

import math
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from singa_lite import dtypes
from singa_lite.autograd import Parameter, Tensor
from singa_lite.backend import Array, Spec, spec_of
from singa_lite.core.context import host_call
from singa_lite.core.tape import Leaf, nodes_behind
from singa_lite.core.tracer import untraced
from singa_lite.distributed.exchanges import (
    Bucket,
    Exchange,
    HalfExchange,
    SparseExchange,
    TopExchange,
    WeightExchange,
    buckets_of,
    inbound,
    outbound,
)
from singa_lite.distributed.joining import join
from singa_lite.distributed.world import World
from singa_lite.errors import ArgumentError, DistributedError
from singa_lite.layer import Layer
from singa_lite.ops.random import generator
from singa_lite.opt import norms
from singa_lite.opt.accumulation import ByParameter
from singa_lite.opt.base import Optimizer, take_gradients
from singa_lite.opt.rules import SGD
from singa_lite.opt.snapshots import States
from singa_lite.opt.state import Slots

__all__ = ["DistOpt"]

AnyExchange = TypeVar("AnyExchange", bound=Exchange)

BUCKET_SIZE = 2**21
_HELD_BACK = "held_back"
"""The slot for what sparse updates have yet to send."""


class DistOpt(Optimizer):
    """An optimizer that applies the rule of `opt` to the mean of all the ranks' gradients.

    Without a launcher there is one rank. It shares its settings, such as `lr`, and its state with
    `opt`. The other arguments are SINGA's: MPI supplies the ranks, and each update method takes
    its bucket size.
    """

    opt: Optimizer
    _exchanges: dict[Hashable, Any]
    """By kind, bucket size and parameters. It is empty until the first step."""

    def __init__(
        self,
        opt: Optimizer | None = None,
        nccl_id: object = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        buffSize: int = 4194304,
    ) -> None:
        if not isinstance(opt, Optimizer | None):
            raise ArgumentError(f"DistOpt wraps an optimizer, but got a {type(opt).__name__}.")
        vars(self).update(opt=SGD() if opt is None else opt, _exchanges={})
        vars(self)["_is_pure"] = self.opt._is_pure
        if world_size not in (None, join().size):
            raise DistributedError(
                f"world_size is {world_size}, but the job has {self.world_size} ranks. Start it "
                f"with `mpiexec -n {world_size}`."
            )
        self._synchronize(self.opt.params or ())

    def __getattr__(self, name: str) -> Any:
        if name == "opt" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.opt, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.opt, name, value)

    def __getstate__(self) -> dict[str, object]:
        """An exchange holds a connection, which cannot be copied."""
        return vars(self) | {"_exchanges": {}}

    def __repr__(self) -> str:
        return f"DistOpt({self.opt!r}, world_size={self.world_size})"

    @property
    def rule_name(self) -> str:
        return self.opt.rule_name

    @property
    def world(self) -> World:
        return join()

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self.world.size

    @property
    def global_rank(self) -> int:
        """This process's rank, from 0."""
        return self.world.rank

    @property
    def local_rank(self) -> int:
        """The rank among those on this host."""
        return self.world.local_rank

    @property
    def communicator(self) -> Any:
        """The job's mpi4py communicator, or None without `mpiexec`."""
        return self.world.communicator

    def attach(self, model: Layer) -> None:
        self.opt.attach(model)
        self._synchronize([x for _, x in model.walk() if isinstance(x, Tensor) and x.is_leaf])

    def _synchronize(self, tensors: Sequence[Tensor], random_state: bool = True) -> None:
        """Until the first step, give every rank the first one's weights and random state."""
        if self._exchanges or self.world_size == 1:
            return
        with untraced():
            if len(set(self.world.gather(tuple(t.shape for t in tensors)))) > 1:
                raise DistributedError(
                    "The ranks do not have the same parameters. Build and compile the same model "
                    "on each, and give it the optimizer with set_optimizer."
                )
            if random_state:
                generator.set_state(self.world.broadcast(generator.get_state()))
            for tensor in tensors:
                if not np.array_equal(first := self.world.broadcast(tensor.numpy()), tensor):
                    tensor.data = first

    def __call__(self, loss: Tensor) -> None:
        self.backward_and_update(loss)

    def backward_and_update(self, loss: Tensor, threshold: int = BUCKET_SIZE) -> None:
        """One step. Gradients leave in buckets of `threshold` elements while backward goes on."""
        if self.world_size == 1:
            self.opt(loss)
        else:
            self._exchanging_step(loss, Exchange, threshold)

    def backward_and_update_half(
        self,
        loss: Tensor,
        threshold: int = BUCKET_SIZE,
        clipping: bool = False,
        clip_Value: float = 100,
    ) -> None:
        """One step that sends float16. `clipping` first limits each element to `clip_Value`."""
        self._exchanging_step(loss, HalfExchange, threshold, clip_Value if clipping else math.inf)

    def backward_and_sparse_update(
        self,
        loss: Tensor,
        threshold: int = BUCKET_SIZE,
        spars: float = 0.05,
        topK: bool = False,
        corr: bool = True,
    ) -> None:
        """One step that sends only elements of size `spars` or more.

        With `topK`, it sends the largest fraction `spars` of each bucket instead. With `corr`,
        what was held back is added to the next gradient.
        """
        if not (0 < spars <= 1 if topK else spars >= 0):
            raise ArgumentError(f"spars is a size, or with topK a fraction, but got {spars}.")
        self._exchanging_step(loss, TopExchange if topK else SparseExchange, threshold, spars, corr)

    def _exchanging_step(
        self,
        loss: Tensor,
        kind: type[Exchange],
        threshold: int,
        setting: float | None = None,
        holds_back: bool = False,
    ) -> None:
        def step(loss: Tensor, setting: Tensor | None, weight: Tensor | None) -> None:
            exchange = self._exchange(kind, threshold, loss)
            self._average(exchange, self.backward(loss), weight, setting, holds_back)

        given = None if setting is None else Tensor(setting, dtypes.float64)
        self._take_step((kind, threshold, holds_back), step, loss, given)

    def backward_and_partial_update(self, loss: Tensor, threshold: int = BUCKET_SIZE) -> None:
        """One step on this rank's own gradients. Then one bucket of weights is averaged, in turn.

        The ranks' weights stay close, but not equal.
        """
        self._take_step((WeightExchange, threshold), partial(self._partial_step, threshold), loss)

    def _partial_step(self, threshold: int, loss: Tensor, weight: Tensor | None) -> None:
        exchange = self._exchange(WeightExchange, threshold, loss)
        turn = self.step_counter % max(len(exchange.buckets), 1)
        # Every rank must count every step, or their turns would drift apart.
        self._step_from(loss, None if weight is None else weight + (weight == 0))
        weights = [*map(outbound, exchange.parameters)]
        averaged = host_call(exchange.average_one, [turn.array, *weights], [*map(spec_of, weights)])
        for parameter, array in zip(exchange.parameters, averaged):
            parameter.data = inbound(array, parameter)

    def step(self) -> None:
        """After a `backward()` of your own: average each `.grad`, apply it and clear it."""
        if self.world_size == 1:
            self.opt.step()
        else:
            super().step()

    def _step_from_gradients(self, weight: Tensor | None) -> None:
        self._average(self._exchange(Exchange, BUCKET_SIZE), (), weight)

    def end_epoch(self) -> None:
        self.opt.end_epoch()
        self.average_held_back()

    def average_held_back(self) -> None:
        """Give every rank the mean of what sparse updates have held back, which keeps its sum.

        One rank's checkpoint then serves them all. `fit` does this after each epoch.
        """
        for parameter in self.named_parameters().values():
            if (held_back := self.state[parameter].tensors.get(_HELD_BACK)) is not None:
                self.all_reduce(held_back)
                held_back /= self.world_size

    def all_reduce(self, tensor: Tensor) -> None:
        """Replace the values by their sum over the ranks."""
        wide = (tensor if tensor.dtype.kind in "iu" else norms.widened(tensor)).array
        tensor.data = Tensor.wrap(host_call(self.world.summed, [wide], [spec_of(wide)])[0])

    def wait(self) -> None:
        """SINGA's scripts call this after `all_reduce`, which here has finished already."""

    def _exchange(
        self, kind: type[AnyExchange], threshold: int, loss: Tensor | None = None
    ) -> AnyExchange:
        """For all the parameters that any rank might use, in an order that all ranks share."""
        known: Iterable[Tensor] | None = self.params
        if known is None:
            model = self.state.model
            inside = [] if model is None else [member for _, member in model.walk()]
            nodes = nodes_behind([loss.edge] if isinstance(loss, Tensor) else [])
            reached = [node.tensor() for node in nodes if isinstance(node, Leaf)]
            known = dict.fromkeys(p for p in (*inside, *reached) if isinstance(p, Parameter))
        parameters = [p for p in known if p.requires_grad]
        if (key := (kind, threshold, *map(id, parameters))) not in self._exchanges:
            self._synchronize(parameters, random_state=False)
            for earlier in self._exchanges.values():  # Thawing layer by layer makes many.
                for bucket in earlier.buckets:
                    bucket.release()
            self._exchanges[key] = kind(self.world, list(buckets_of(parameters, threshold)))
        exchange: AnyExchange = self._exchanges[key]
        return exchange

    def _average(
        self,
        exchange: Exchange,
        finished: Iterable[Tensor],
        weight: Tensor | None,
        setting: Tensor | None = None,
        holds_back: bool = False,
    ) -> None:
        """Buckets leave in one order on every rank, each as soon as all of it is `finished`."""
        waiting, ready, own = deque(exchange.buckets), set(), set()
        given = [x if x is None else x.array for x in (weight, setting)]
        (total_weight,) = host_call(exchange.begin, given, [Spec((), dtypes.float64)])
        send = partial(self._send, exchange, total_weight, holds_back)
        try:
            for parameter in finished:
                ready.add(parameter)
                while waiting and ready.issuperset(waiting[0].parameters):
                    own |= send(waiting.popleft())
        except BaseException:  # What a failed pass leaves in `.grad` would go into the next step.
            take_gradients(exchange.parameters)
            raise
        for bucket in waiting:
            own |= send(bucket)
        counts, *means = host_call(exchange.finish, [total_weight], exchange.returns())
        parameters = exchange.parameters
        # As in one process, a parameter that no rank used gets no decay and no momentum.
        used = {p: Tensor.wrap(counts)[i] > 0 for i, p in enumerate(parameters) if p not in own}
        gradients = {p: inbound(mean, p) for p, mean in zip(parameters, means)}
        self.descend(gradients, used, None if weight is None else Tensor.wrap(total_weight))

    def _send(
        self, exchange: Exchange, begun: Array, holds_back: bool, bucket: Bucket
    ) -> set[Tensor]:
        """Gives those of the bucket's parameters for which this rank has a gradient."""
        own = take_gradients(bucket.parameters)
        gradients = [outbound(own[p]) if p in own else None for p in bucket.parameters]
        if not holds_back:
            host_call(exchange.send, [begun, *gradients], returns=())
            return set(own)
        slots = [self.state[p].get(_HELD_BACK, norms.widened(p)) for p in bucket.parameters]
        held_back = host_call(
            exchange.send, [begun, *gradients, *map(outbound, slots)], bucket.specs
        )
        for slot, array in zip(slots, held_back):
            slot.assign(inbound(array, slot))
        return set(own)

    # The rest is up to the rule, whose class may have overridden any of it.

    def updated(self, value: Tensor, gradient: Tensor, lr: Tensor, slots: Slots) -> Tensor:
        return self.opt.updated(value, gradient, lr, slots)

    def backward(self, loss: Tensor) -> Iterator[Tensor]:
        return self.opt.backward(loss)

    def descend(
        self,
        gradients: ByParameter,
        conditions: ByParameter | None = None,
        weight: Tensor | None = None,
    ) -> None:
        self.opt.descend(gradients, conditions, weight)

    def apply(self, param_name: str | None, param_value: Tensor, param_grad: Tensor) -> None:
        self.opt.apply(param_name, param_value, param_grad)

    def apply_accumulated(self) -> None:
        self.opt.apply_accumulated()

    def get_states(self) -> dict[str, Any]:
        return self.opt.get_states()

    def set_states(self, states: States) -> None:
        self.opt.set_states(states)
