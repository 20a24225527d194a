"""The names of a file's inputs and outputs, and which of their axes may vary."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from onnx_io.errors import ExportError
from onnx_io.exporting.function import ExportedFunction
from onnx_io.graphs import Dims, Names, dims_of
from singa_lite import Tensor, dtypes
from singa_lite.backend import NumpyArray
from singa_lite.callers import users_line
from singa_lite.layer import Layer

AxisNames: TypeAlias = Mapping[int, str | None] | Sequence[int]
DynamicAxes: TypeAlias = Mapping[str, AxisNames] | Mapping[int, AxisNames] | Literal[False] | None


@dataclass
class Probe:
    """What the model gives when some named axes have other `sizes` than in the examples."""

    sizes: dict[str, int]
    inputs: list[Tensor]
    expected: list[NumpyArray]


class Signature:
    """`axes[i]` names the axes of input i that may vary. `output_axes` renames the outputs'."""

    def __init__(
        self,
        function: ExportedFunction,
        input_names: Sequence[str] | None,
        output_names: Sequence[str] | None,
        dynamic_axes: DynamicAxes,
    ) -> None:
        self.function = function
        names = Names()
        self.inputs = _names("input", input_names, function.input_names, names)
        self.outputs = _names("output", output_names, function.output_names, names)
        self.axes: list[dict[int, str]] = [{} for _ in self.inputs]
        self.output_axes: list[dict[int, str]] = [{} for _ in self.outputs]
        self._asked_for: set[str] = set()
        if dynamic_axes is not False:
            self._name_default_axes()
            for key, chosen in (dynamic_axes or {}).items():
                self._name_axes(key, chosen)

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each named axis in the examples."""
        sizes: dict[str, int] = {}
        for x, axes in zip(self.function.examples, self.axes):
            for axis, name in axes.items():
                if sizes.setdefault(name, x.shape[axis]) != x.shape[axis]:
                    raise ExportError(
                        f"The axis {name!r} is {sizes[name]} in one example and {x.shape[axis]} "
                        "in another. Give them different names in dynamic_axes."
                    )
        return sizes

    def dims(self, position: int) -> Dims:
        shape = self.function.examples[position].shape
        return [self.axes[position].get(axis, n) for axis, n in enumerate(shape)]

    def fixing(self, name: str) -> str:
        """The argument that makes the axis `name` static, as the user would write it."""
        fixed = {
            x: {axis: None for axis in axes if axes[axis] == name}
            for x, axes in zip(self.inputs, self.axes)
        }
        return f"dynamic_axes={ ({x: axes for x, axes in fixed.items() if axes}) }"

    def probe(self, sizes: dict[str, int]) -> Probe | Exception:
        """The model at other sizes, or its refusal of them."""
        rng = np.random.default_rng(0)
        inputs = [
            _resized(x, {axis: sizes[name] for axis, name in axes.items() if name in sizes}, rng)
            for x, axes in zip(self.function.examples, self.axes)
        ]
        try:
            return Probe(sizes, inputs, self.function.results(inputs))
        except Exception as error:  # The user's own assertions count as much as our shape rules.
            return error

    def second_sizes(self) -> list[Probe]:
        """Run the model with each named axis at other sizes.

        If none works, a default axis becomes fixed, and one that the user named is an error.
        """
        probes = []
        for name in self.sizes:
            found = self._other_sizes(name)
            if isinstance(found, Exception) and name not in self._asked_for:
                holders = [axes for axes in self.axes if name in axes.values()]
                _forget(name, holders[1:])  # Later inputs may match the first by chance.
                found = self._other_sizes(name) if holders[1:] else found
            if not isinstance(found, Exception):
                probes += found
            elif name not in self._asked_for:
                # A plain function's leading axis need not be a batch at all.
                if any(isinstance(x, Layer) for x in self.function.members().values()):
                    warnings.warn_explicit(self._why_fixed(name, found), UserWarning, *users_line())
                _forget(name, self.axes)
            else:
                raise ExportError(self._why_fixed(name, found)) from found
        return probes

    def _why_fixed(self, name: str, refusal: Exception) -> str:
        return (
            f"The axis {name!r} cannot be dynamic, since the model itself fails at sizes other "
            f"than {self.sizes[name]}: {refusal!r}. Take sizes from x.shape, or fix the axis with "
            f"{self.fixing(name)}."
        )

    def _other_sizes(self, name: str) -> list[Probe] | Exception:
        """One probe for a batch, and two for any other axis.

        After a stride, two sizes can give the same shape, so one probe could miss a size that was
        written into the file. If the axis cannot vary alone, it varies with all of equal size.
        """
        n, found, refusals = self.sizes[name], [], []
        is_batch = all(a == 0 for axes in self.axes for a in axes if axes[a] == name)
        alike = [other for other, size in self.sizes.items() if size == n]
        groups = [[name], alike] if len(alike) > 1 else [[name]]
        for group in groups:
            for size in _sizes_near(n):
                result = self.probe(dict.fromkeys(group, size))
                if isinstance(result, Exception):
                    refusals.append(result)
                    continue
                found.append(result)
                if len(found) == (1 if is_batch else 2):
                    break
            if found:
                return found
        return refusals[0]

    def _name_default_axes(self) -> None:
        """The axes that an imported file declares free, and the batch.

        The batch is every leading axis that has the size of the first input's.
        """
        examples = self.function.examples
        sizes: dict[str, int] = {}
        for x, axes, port in zip(examples, self.axes, self.function.declared):
            for axis, dim in enumerate((port and dims_of(port)) or []):
                if port is None or isinstance(dim, int):
                    continue
                # Some exporters give all unknown sizes one name, which does not make them equal.
                names = [dim] if dim else []
                names += [] if axis else ["batch"]
                n = x.shape[axis]
                fitting = (
                    a for a in names if a not in axes.values() and sizes.setdefault(a, n) == n
                )
                axes[axis] = next(fitting, f"{port.name}_{axis}")
        first = next((i for i, x in enumerate(examples) if x.ndim), None)
        for x, axes, port in zip(examples, self.axes, self.function.declared):
            is_free = port is None or dims_of(port) is None
            if first is not None and is_free and x.shape[:1] == examples[first].shape[:1]:
                axes[0] = self.axes[first].get(0, "batch")
            elif port and x.shape[:1] == (1,) and (dims_of(port) or [])[:1] == [1]:
                axes[0] = "batch"

    def _name_axes(self, key: str | int, chosen: AxisNames) -> None:
        ports = [*self.inputs, *self.outputs]
        if key not in (*ports, *range(len(self.inputs))):
            raise ExportError(f"dynamic_axes names {key!r}, but the file has only {ports}.")
        position = ports.index(key) if isinstance(key, str) else key
        axes, port = [*self.axes, *self.output_axes][position], ports[position]
        ranks = [x.ndim for x in self.function.examples] + [y.ndim for y in self.function.expected]
        rank = ranks[position]
        for axis in chosen:
            if not -rank <= axis < rank:
                raise ExportError(f"dynamic_axes names axis {axis} of {port!r}, which has {rank}.")
            default = axes.pop(axis % rank, f"{port}_{axis % rank}")
            if name := chosen[axis] if isinstance(chosen, Mapping) else default:
                if axis % rank == 0 and position < len(self.inputs):
                    _rename(default, name, self.axes, self._asked_for)
                axes[axis % rank] = name
                self._asked_for.add(name)


def _names(
    kind: str, given: Sequence[str] | None, found: Sequence[str | None], names: Names
) -> list[str]:
    if given is None:
        stems = [kind if len(found) == 1 else f"{kind}_{i}" for i in range(len(found))]
        return [names.claim(name or stem) for name, stem in zip(found, stems)]
    chosen = [given] if isinstance(given, str) else list(given)
    if len(chosen) != len(found):
        raise ExportError(f"{kind}_names has {len(chosen)} names for {len(found)} {kind}s.")
    if [names.claim(name) for name in chosen] != chosen:
        raise ExportError(f"Each input and output needs a name of its own, but got {chosen}.")
    return chosen


def _rename(old: str, new: str, holders: list[dict[int, str]], kept: set[str]) -> None:
    """Rename an axis everywhere, unless the user chose its name."""
    if old in kept:
        return
    for axes in holders:
        axes.update({axis: new for axis in axes if axes[axis] == old})


def _forget(name: str, holders: list[dict[int, str]]) -> None:
    for axes in holders:
        for axis in [axis for axis in axes if axes[axis] == name]:
            del axes[axis]


def _sizes_near(n: int) -> Iterator[int]:
    """The first differs from `n` in parity, which is where a model with strides goes wrong."""
    sizes = dict.fromkeys([n + (n // 2 | 1), 2 * n, n + 1, n - 1, n // 2, n + 2])
    return (size for size in sizes if size not in (0, n) and size > 0)


def _resized(x: Tensor, sizes: Mapping[int, int], rng: np.random.Generator) -> Tensor:
    """Values like x's, so that they stay valid indices or probabilities, but not mere repeats."""
    values = x.numpy()
    for axis, size in sizes.items():
        n = values.shape[axis]
        shape = (*values.shape[:axis], size, *values.shape[axis + 1 :])
        values = values.take(np.arange(size) % n, axis) if n else np.zeros(shape, values.dtype)
    if sizes and dtypes.is_float(x.dtype):
        noise = rng.uniform(0.5, 1, values.shape)
        values = np.asarray(values * noise if values.any() else noise).astype(x.dtype)
    return Tensor(values, requires_grad=x.requires_grad)
