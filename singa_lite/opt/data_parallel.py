"""Data-parallel training over MPI."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from singa_lite.autograd import Parameter, Tensor
from singa_lite.backend import NumpyArray, spec_of
from singa_lite.core.context import host_call, steps_are_skipped
from singa_lite.core.tape import Leaf, nodes_behind
from singa_lite.core.tracer import untraced
from singa_lite.distributed.exchanges import (
    Bucket,
    Exchange,
    HalfExchange,
    SparseExchange,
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
from singa_lite.opt.base import Optimizer, take_gradients
from singa_lite.opt.rules import SGD

__all__ = ["DistOpt"]

BUCKET_SIZE = 2**21
_HELD_BACK = "held_back"


class _Shared:
    """What changes as training goes on, and so must be opaque to graph mode's guards."""

    __slots__ = ("residuals", "started")

    def __init__(self) -> None:
        self.started = False
        self.residuals: dict[Tensor, NumpyArray] = {}


class DistOpt:
    """Wraps `opt`, so that each step uses the mean of all the ranks' gradients.

    Without `mpiexec` there is one rank. Attributes such as `lr` are those of `opt`. The other
    arguments are SINGA's: MPI supplies the ranks, and each update method takes its bucket size.
    """

    opt: Optimizer
    _shared: _Shared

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
        vars(self).update(opt=SGD() if opt is None else opt, _shared=_Shared())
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

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.opt, name, value)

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
        if self._shared.started or self.world_size == 1:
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
            self._exchanging(loss, threshold, Exchange)

    def backward_and_update_half(
        self,
        loss: Tensor,
        threshold: int = BUCKET_SIZE,
        clipping: bool = False,
        clip_Value: float = 100,
    ) -> None:
        """One step that sends float16. `clipping` first limits each element to `clip_Value`."""
        limit = clip_Value if clipping else math.inf
        self._exchanging(loss, threshold, HalfExchange, limit)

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
        residuals = self._shared.residuals if corr else None
        self._exchanging(loss, threshold, SparseExchange, spars, topK, residuals)

    def _exchanging(self, loss: Tensor, threshold: int, kind: Any, *settings: Any) -> None:
        def step(loss: Tensor) -> None:
            exchange = kind(self.world, self._buckets(threshold, loss), *settings)
            self._step(exchange, self.opt.backward(loss))

        if not steps_are_skipped():
            key = (kind, threshold, *settings[:2], *[x is None for x in settings[2:]])
            self.opt.as_one_call(key, step, loss)

    def backward_and_partial_update(self, loss: Tensor, threshold: int = BUCKET_SIZE) -> None:
        """One step on this rank's own gradients. Then one bucket of weights is averaged, in turn.

        The ranks' weights stay close, but not equal.
        """
        if not steps_are_skipped():
            self.opt.as_one_call(("partial", threshold), partial(self._partial, threshold), loss)

    def _partial(self, threshold: int, loss: Tensor) -> None:
        buckets, world = self._buckets(threshold, loss), self.world
        turn = self.opt.step_counter % max(len(buckets), 1)
        self.opt(loss)
        parameters = [p for bucket in buckets for p in bucket.parameters]

        def average_one(turn: NumpyArray, *arrays: NumpyArray) -> list[NumpyArray]:
            values, bucket = dict(zip(parameters, arrays)), buckets[int(turn)]
            exchange = Exchange(world, [bucket])
            exchange.begin()
            exchange.send(*[values[p] for p in bucket.parameters])
            values.update(zip(bucket.parameters, exchange.finish([])[1:]))
            return [x.astype(p.dtype) for p, x in values.items()]

        weights = [*map(outbound, parameters)]
        averaged = host_call(average_one, [turn.array, *weights], [*map(spec_of, weights)])
        for parameter, array in zip(parameters, averaged):
            parameter.data = inbound(array, parameter)

    def step(self) -> None:
        """After a `backward()` of your own: average each `.grad`, apply it and clear it."""
        if self.opt.applied_by_hand or self.world_size == 1:
            self.opt.step()
        else:
            self.opt.with_gradients()
            self._step(Exchange(self.world, self._buckets(BUCKET_SIZE)), ())

    def average_held_back(self) -> None:
        """Give every rank the mean of what sparse updates have held back, which keeps its sum.

        One rank's checkpoint then serves them all. `fit` does this after each epoch.
        """
        residuals = self._shared.residuals
        for parameter, own in residuals.items():
            residuals[parameter] = np.mean(self.world.gather(own), 0)

    def get_states(self) -> dict[str, Any]:
        """Those of the wrapped optimizer, and what this rank's sparse updates have held back."""
        named, residuals = self.opt.named_parameters().items(), self._shared.residuals
        held = {name: inbound(residuals[p].copy(), p) for name, p in named if p in residuals}
        return self.opt.get_states() | ({_HELD_BACK: held} if held else {})

    def set_states(self, states: Mapping[str, Any]) -> None:
        """Go back to what `get_states` gave. Nothing changes unless all of it fits."""
        self.opt.set_states(states)  # It checks the remainders as it does any slot.
        self._shared.residuals.clear()  # Compiled steps hold on to this dict.
        for parameter, slots in self.opt.state.slots.items():
            if (held := slots.tensors.pop(_HELD_BACK, None)) is not None:
                self._shared.residuals[parameter] = np.array(outbound(held))

    def all_reduce(self, tensor: Tensor) -> None:
        """Replace the values by their sum over the ranks."""
        world = self.world

        def summed(array: NumpyArray) -> list[NumpyArray]:
            total = np.array(array, order="C")
            world.start_sum(total)
            world.wait()
            return [total]

        wide = norms.widened(tensor) if tensor.dtype.kind not in "iu" else tensor
        tensor.data = Tensor.wrap(host_call(summed, [wide.array], [spec_of(wide.array)])[0])

    def wait(self) -> None:
        """SINGA's scripts call this after `all_reduce`, which here has finished already."""

    def _buckets(self, threshold: int, loss: Tensor | None = None) -> list[Bucket]:
        """Of all the parameters that any rank might use, in an order that all ranks share."""
        known: Iterable[Any] | None = self.opt.params
        if known is None:
            model = self.opt.state.model
            inside = [] if model is None else [member for _, member in model.walk()]
            nodes = nodes_behind([loss.edge] if isinstance(loss, Tensor) else [])
            reached = [node.tensor() for node in nodes if isinstance(node, Leaf)]
            known = dict.fromkeys(p for p in (*inside, *reached) if isinstance(p, Parameter))
        parameters = [p for p in known if p.requires_grad]
        self._synchronize(parameters, random_state=False)
        self._shared.started = True
        return list(buckets_of(parameters, threshold))

    def _step(self, exchange: Exchange, finished: Iterable[Tensor]) -> None:
        """Buckets leave in one order on every rank, each as soon as all of it is `finished`."""
        waiting, ready = deque(exchange.buckets), set()
        present: list[bool] = []

        def send_next() -> None:
            parameters = waiting.popleft().parameters
            own = take_gradients(parameters)
            present.extend(p in own for p in parameters)
            gradients = [outbound(own[p]) if p in own else None for p in parameters]
            host_call(exchange.send, gradients, returns=())

        host_call(exchange.begin, [], returns=())
        for parameter in finished:
            ready.add(parameter)
            while waiting and ready.issuperset(waiting[0].parameters):
                send_next()
        while waiting:
            send_next()
        counts, *means = host_call(partial(exchange.finish, present), [], exchange.returns())
        parameters = [p for bucket in exchange.buckets for p in bucket.parameters]
        # As in one process, a parameter that no rank used gets no decay and no momentum.
        used = {p: Tensor.wrap(counts)[i] > 0 for i, p in enumerate(parameters) if not present[i]}
        self.opt.descend({p: inbound(mean, p) for p, mean in zip(parameters, means)}, used)
