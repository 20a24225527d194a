"""`quantize`, written once for native layers and imported graphs. `parts.py` is what they share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from singa_lite.backend import NumpyArray, Spec
from singa_lite.core.revision import revision
from singa_lite.core.tracer import untraced
from singa_lite.core.transaction import transaction
from singa_lite.core.tree import Tree
from singa_lite.errors import ArgumentError, StateError
from singa_lite.layer import slabs
from singa_lite.layer.base import Layer
from singa_lite.layer.ownership import layers_in
from singa_lite.layer.patterns import aliases_in, matching
from singa_lite.layer.quantization import encoding
from singa_lite.layer.quantization.calibration import Calibration, Site
from singa_lite.layer.quantization.native import NativePart
from singa_lite.layer.quantization.parts import Candidate, Changes, Fold, HasOwnPart, Part
from singa_lite.layer.quantization.report import QuantizationReport, WeightReport
from singa_lite.layer.quantization.statistics import Histogram, Moments, Statistic
from singa_lite.layer.quantized_activations import Range
from singa_lite.layer.weight_list import let_go, weights_in

_FORMATS = ("int8", "int4")
_MOST_MOMENT_BYTES = 1 << 30
"""GPTQ's statistics for more weights than fit in this are gathered in several passes."""


class Chosen(NamedTuple):
    part: Part
    key: str
    """Its name within the part."""
    weight: Candidate

    @property
    def input(self) -> Site:
        return Site(self.part, self.key, True)


def quantize(
    net: Layer,
    format: Literal["int8", "int4"] = "int8",
    calibration: Tree = None,
    *,
    only: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    block_size: int = 32,
) -> QuantizationReport:
    """Quantize the matrices, convolutions and embeddings of `net`, in place. Returns a report.

    "int8" has a scale for each channel. Its inputs are rounded by their own range on each call, or
    given `calibration`, by fixed ranges. BatchNorm is then folded into convolutions, and training
    is quantization-aware. "int4" has a scale for each `block_size` weights, and uses `calibration`
    to make up for rounding errors (GPTQ).

    `calibration` is an array of examples, a tuple or a mapping of such arrays, or a list of batches
    in those forms. `only` and `skip` are patterns as in `Layer.freeze`. After an error, `net` is as
    it was.
    """
    if not isinstance(net, Layer):
        raise ArgumentError(f"quantize needs a layer or a model, not a {type(net).__name__}.")
    if not isinstance(format, str) or format not in _FORMATS:
        raise ArgumentError(f"format must be one of {list(_FORMATS)}, but got {format!r}.")
    if block_size not in encoding.BLOCK_SIZES:
        sizes = list(encoding.BLOCK_SIZES)
        raise ArgumentError(f"block_size must be one of {sizes}, but got {block_size!r}.")
    before = net.get_params().values()  # Raises if they have yet to be created.
    with untraced(), transaction():
        chosen, skipped = _choose(net, _listed(only), _listed(skip))
        for name, each in chosen.items():
            _check_finite(name, each.weight)
        keys: dict[Part, list[str]] = {}
        for each in chosen.values():
            keys.setdefault(each.part, []).append(each.key)
        data = None if calibration is None else Calibration(net, calibration, keys)
        changes = {part: Changes() for part in keys}
        if format == "int8":
            reports = dict(_to_int8(chosen, data, changes))
        else:
            reports = dict(_to_int4(chosen, data, changes, int(block_size)))
            _move_into_slabs(changes.values())
        for change in [part.prepare(own) for part, own in changes.items()]:
            change()
    revision.advance()
    let_go(net, before)
    return QuantizationReport({name: reports[name] for name in chosen}, skipped)


def _listed(patterns: str | Sequence[str]) -> Sequence[str]:
    return [patterns] if isinstance(patterns, str) else patterns


def _choose(
    net: Layer, only: Sequence[str], skip: Sequence[str]
) -> tuple[dict[str, Chosen], dict[str, str]]:
    """The weights to quantize, and for each that was asked for and cannot be, why."""
    parts: list[tuple[str, Part]] = [("", NativePart(net))]
    parts += [(p, x.part_to_quantize()) for p, x in layers_in(net) if isinstance(x, HasOwnPart)]
    found: dict[str, Chosen] = {}
    refusals, aliases = dict[str, str](), dict(aliases_in(net))
    for prefix, part in parts:
        found |= {
            prefix + key: Chosen(part, key, x) for key, x in part.floats.items() if x.values.size
        }
        refusals |= {prefix + key: reason for key, reason in part.refusals.items()}
        for key, weight in part.floats.items():
            shared = [prefix + other for other in weight.also_known_as]
            known = [alias for name in (prefix + key, *shared) for alias in aliases.get(name, ())]
            aliases[prefix + key] = [*shared, *known]
    done = [name for name, weight in weights_in(net).items() if weight.form.quantized]
    names = [*found, *refusals, *done]
    left_out = set(matching(names, skip, aliases) if skip else ())
    wanted = [name for name in matching(names, only, aliases) if name not in left_out]
    chosen = {name: found[name] for name in wanted if name in found}
    skipped = {name: refusals[name] for name in wanted if name in refusals}
    if chosen:
        return chosen, skipped
    if again := [name for name in wanted if name in done]:
        raise StateError(f"{again[0]} is quantized already, and no float weight is left.")
    reasons = "".join(f" {name}: {reason}." for name, reason in skipped.items())
    raise ArgumentError(f"{type(net).__name__} has no weight to quantize.{reasons}")


def _check_finite(name: str, weight: Candidate) -> None:
    for subject, values in (name, weight.values), (f"The bias of {name}", weight.bias):
        if values is not None and not np.isfinite([values.min(), values.max()]).all():
            count = np.count_nonzero(~np.isfinite(values))
            raise ArgumentError(f"{subject} is NaN or infinite in {count} of {values.size} values.")


def _gather(data: Calibration, statistics: Mapping[Site, Statistic]) -> None:
    def receive(site: Site, x: NumpyArray) -> None:
        if site in statistics:
            statistics[site].add(x)

    data.run(receive)


def _to_int8(
    chosen: Mapping[str, Chosen], data: Calibration | None, changes: Mapping[Part, Changes]
) -> Iterator[tuple[str, WeightReport]]:
    input_ranges = {} if data is None else _fix_ranges(data, changes)
    norms = {} if data is None else {part: _norms_by_weight(part) for part in changes}
    for name, each in chosen.items():
        part, key, weight = each
        if (norm := norms.get(part, {}).get(key)) is not None:
            with np.errstate(all="ignore"):
                weight = encoding.folded(weight, part.norm(norm))
            _check_finite(f"{name} with its BatchNorm", weight)
            assert weight.bias is not None
            changes[part].folds[key] = Fold(norm, weight.bias)
        # No runtime has an integer kernel for a transposed convolution.
        float_inputs = weight.kind == "convolution" and weight.axis == 1
        fixed = None if float_inputs else input_ranges.get(each.input)
        changes[part].weights[key], report = encoding.as_int8(weight, fixed, float_inputs)
        yield name, report


def _norms_by_weight(part: Part) -> dict[str | None, str | None]:
    made = part.flow.activations
    return {made[source].maker: made[result].maker for result, source in part.flow.folds().items()}


def _fix_ranges(data: Calibration, changes: Mapping[Part, Changes]) -> dict[Site, Range]:
    """Enter the activations' ranges in `changes`, and give those of the weights' inputs."""
    deciding: dict[Site, Site] = {}
    for part in changes:
        owners = {name: Site(part, owner, False) for name, owner in part.flow.rounded().items()}
        deciding |= {Site(part, name, False): owner for name, owner in owners.items()}
        for key, sources in part.flow.inputs.items():
            site, shared = Site(part, key, True), {owners.get(name or "") for name in sources}
            deciding[site] = (shared.pop() if len(shared) == 1 else None) or site
    deciding = {site: owner for site, owner in deciding.items() if owner in data.extremes}
    histograms = {
        site: Histogram(*data.extremes[site], site.part.flow.ranges_in_use)
        for site in deciding.values()
    }
    _gather(data, histograms)
    best = {site: histogram.best_range() for site, histogram in histograms.items()}
    for site, owner in deciding.items():
        if not site.is_input and (fixed := site.part.flow.fixed.get(site.name)):
            # A range that was made for one reader may clip what the others need.
            error = histograms[owner].error_of
            best[owner] = fixed if error(fixed) <= 2 * error(best[owner]) else best[owner]
    for site, owner in deciding.items():
        if not site.is_input:
            changes[site.part].ranges[site.name] = best[owner]
    return {site: best[owner] for site, owner in deciding.items() if site.is_input}


def _to_int4(
    chosen: Mapping[str, Chosen],
    data: Calibration | None,
    changes: Mapping[Part, Changes],
    block_size: int,
) -> Iterator[tuple[str, WeightReport]]:
    for group in _groups(chosen):
        moments: dict[Site, Moments] = {}
        if data is not None:
            moments = {
                each.input: Moments(encoding.inputs_of(each.weight))
                for each in group.values()
                if each.input in data.extremes and _can_compensate(each.weight)
            }
            _gather(data, moments)
        for name, each in group.items():
            weights, found = changes[each.part].weights, moments.pop(each.input, None)
            if encoding.takes_blocks(each.weight):
                mean = None if found is None else found.mean
                if mean is not None and not np.isfinite(mean.trace()):
                    raise ArgumentError(f"Some values of {each.input} are too large to square.")
                weights[each.key], report = encoding.as_int4(each.weight, block_size, mean)
            else:
                weights[each.key], report = encoding.as_int8(each.weight, None, float_inputs=True)
            yield name, report


def _move_into_slabs(changes: Iterable[Changes]) -> None:
    stored = [x for own in changes for w in own.weights.values() for x in w.get_states().values()]
    for x, place in zip(stored, slabs.allocated([Spec(x.shape, x.dtype) for x in stored])):
        place[...] = x.array
        x.array = place


def _can_compensate(weight: Candidate) -> bool:
    return weight.groups == 1 and encoding.takes_blocks(weight)


def _groups(chosen: Mapping[str, Chosen]) -> Iterator[dict[str, Chosen]]:
    group, size = dict[str, Chosen](), 0
    for name, each in chosen.items():
        own = 4 * encoding.inputs_of(each.weight) ** 2
        if group and size + own > _MOST_MOMENT_BYTES:
            yield group
            group, size = {}, 0
        group[name], size = each, size + own
    yield group
