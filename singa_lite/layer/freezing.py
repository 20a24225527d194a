"""`freeze` and `unfreeze`, which also cover parameters that a first call has yet to create.

A lazy layer keeps each request as a `Rule`, and applies it to whatever its `initialize` makes.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from singa_lite.autograd import Parameter, Tensor
from singa_lite.layer import patterns
from singa_lite.layer.ownership import Named, layers_in

if TYPE_CHECKING:
    from singa_lite.layer.base import Layer


class Rule(NamedTuple):
    pattern: str
    trainable: bool
    prefix: str = ""
    """Of the layer that keeps the rule, as seen from the one that the pattern was given to."""
    must_match: bool = True
    """False once the pattern has matched, or may match, somewhere else."""


def set_trainable(layer: Layer, chosen: tuple[str, ...], trainable: bool) -> None:
    """Nothing changes unless each pattern matches."""
    rules = [Rule(pattern, trainable) for pattern in chosen] or [Rule("*", trainable, "", False)]
    _apply(rules, layer.existing_params(), _lazy_in(layer), patterns.aliases_in(layer))


def apply_kept_rules(layer: Layer, created: Iterable[Named]) -> None:
    """To the members that the layer's `initialize` has just made."""
    rules, created = vars(layer).pop("_freezing", ()), list(created)
    for rule in rules:
        parameters: dict[str, Tensor] = {}
        lazy: dict[str, Layer] = {}
        for name, member in created:
            path = rule.prefix + name
            if isinstance(member, Parameter):
                parameters[path] = member
            elif not isinstance(member, Tensor):
                parameters |= {f"{path}.{n}": p for n, p in member.existing_params().items()}
                lazy |= _lazy_in(member, f"{path}.")
        _apply([rule], parameters, lazy, {})


def is_frozen(layer: Layer) -> bool:
    trains = [parameter.requires_grad for parameter in layer.existing_params().values()]
    for lazy in _lazy_in(layer).values():
        names = lazy._awaited_names()
        trains += [_will_train(lazy, name) for name in (["unknown"] if names is None else names)]
    return bool(trains) and not any(trains)


def _will_train(lazy: Layer, name: str) -> bool:
    rules = [rule for rule in lazy._freezing if patterns.matches(rule.pattern, rule.prefix + name)]
    return rules[-1].trainable if rules else True


def _lazy_in(layer: Layer, prefix: str = "") -> dict[str, Layer]:
    return {start: x for start, x in layers_in(layer, prefix) if x._awaits_first_call}


def _apply(
    rules: list[Rule],
    parameters: Mapping[str, Tensor],
    lazy: Mapping[str, Layer],
    aliases: patterns.Aliases,
) -> None:
    awaited = {prefix: layer._awaited_names() for prefix, layer in lazy.items()}
    names = [*parameters, *[prefix + n for prefix, own in awaited.items() for n in own or ()]]
    unknown = [prefix for prefix, own in awaited.items() if own is None]
    last_chances: dict[Rule, str] = {}
    for rule in rules:
        if rule.must_match and not patterns.matched_by(rule.pattern, names, aliases):
            chances = [p for p in unknown if patterns.may_match_under(rule.pattern, p)]
            if not chances:
                raise patterns.no_match(rule.pattern, names)
            if len(chances) == 1:
                last_chances[rule] = chances[0]
    for rule in rules:
        for name in patterns.matched_by(rule.pattern, parameters, aliases):
            parameters[name].requires_grad = rule.trainable
        for prefix, layer in lazy.items():
            kept = rule._replace(prefix=prefix, must_match=last_chances.get(rule) == prefix)
            layer._freezing += (kept,)
