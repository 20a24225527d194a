"""The parameters that an optimizer was given."""

from collections.abc import Iterable, Mapping
from functools import partial

from singa_lite.autograd import Tensor
from singa_lite.core.context import context
from singa_lite.core.revision import revision
from singa_lite.errors import ArgumentError
from singa_lite.layer import Layer
from singa_lite.layer.first_call import adopt

Tensors = Layer | Tensor | Iterable[Tensor] | Mapping[str, Tensor]
Names = dict[Tensor, str | None]


class Listing:
    """Some tensors, or a layer, which it follows as that gains and loses parameters."""

    def __init__(self, params: Tensors) -> None:
        self._layer = params if isinstance(params, Layer) else None
        self._fixed = {} if isinstance(params, Layer) else names_of(params)
        self._names: Names = {}
        self._revision: int | None = None
        if not self.names() and not (self._layer is not None and self._layer.awaits_params()):
            raise ArgumentError("The optimizer was given no parameters to train.")

    def names(self) -> Names:
        """Each tensor once, with its name if it has one. It is the same dict until that changes."""
        if self._revision != revision.count:
            self._revision = revision.count
            own = {} if self._layer is None else names_of(self._layer.existing_params())
            if [*map(id, names := self._fixed | own)] != [*map(id, self._names)]:
                self._names = names
        return self._names

    def add(self, tensor: Tensor) -> None:
        if (journal := context.journal) is not None:
            journal.on_undo(self, partial(self._set_fixed, self._fixed))
        self._set_fixed(self._fixed | {tensor: None})

    def _set_fixed(self, fixed: Names) -> None:
        self._fixed, self._revision = fixed, None

    def __getstate__(self) -> dict[str, object]:
        """Another process counts its own revisions."""
        return vars(self) | {"_revision": None}


def names_of(params: Tensors) -> Names:
    """Each tensor once, with its name if `params` gives one."""
    if isinstance(params, Layer):
        params = params.get_params()
    if isinstance(params, Mapping):
        pairs = [(tensor, name) for name, tensor in params.items()]
    else:
        pairs = [(tensor, None) for tensor in ([params] if isinstance(params, Tensor) else params)]
    for tensor, _ in pairs:
        if not isinstance(tensor, Tensor):
            raise ArgumentError(
                f"`params` needs Tensors, but holds a {type(tensor).__name__}. Give a layer, its "
                "get_params(), or a list of groups such as {'params': layer, 'lr': 0.1}."
            )
        adopt(tensor)  # Graph mode then knows it by identity, even where it is an argument.
    return dict(pairs)
