"""Switching a layer, and all that it owns, between training and eval mode."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from singa_lite.autograd import Tensor
from singa_lite.core.context import context
from singa_lite.layer.ownership import closure_members

if TYPE_CHECKING:
    from singa_lite.layer.base import Layer

_switching: ContextVar[frozenset[int]] = ContextVar("switching", default=frozenset())
"""The ids of the layers whose `train` is under way. Members may lead back to those."""

evaluation_modes: ContextVar[dict[int, bool] | None] = ContextVar("evaluation_modes", default=None)
"""During `predict` and `evaluate`, what this thread has assigned to `training`, by layer id."""


@contextmanager
def lasting_modes() -> Iterator[None]:
    """A mode that is assigned inside goes to the layer itself, even during an evaluation."""
    token = evaluation_modes.set(None)
    try:
        yield
    finally:
        evaluation_modes.reset(token)


_all_off: ContextVar[bool] = ContextVar("all_off", default=False)


def switch_all_off(off: bool) -> None:
    """Hold every layer in eval mode for this thread, until this is undone or `train` is called."""
    if off or _all_off.get():
        context.evaluating = off
    _all_off.set(off)


def set_mode(layer: Layer, training: bool) -> None:
    """It goes through each member's `train`, which a subclass may override."""
    if training and context.layer is None and evaluation_modes.get() is None:
        switch_all_off(False)
    layer.training = training
    token = _switching.set(under_way := _switching.get() | {id(layer)})
    try:
        for _, member in layer.members():
            if isinstance(member, Tensor) or id(member) in under_way:
                continue
            if member._keeps_eval_mode and any(member is x for _, x in closure_members(layer)):
                _pause_or_resume(member, training)
            else:
                member.train(training)
    finally:
        _switching.reset(token)


def _pause_or_resume(model: Layer, training: bool) -> None:
    """A model that its user has put in eval mode, as a teacher is, stays in it."""
    if training and model._paused_by_owner:
        model.train(True)
    elif not training:
        was_training = model._training or model._paused_by_owner
        model.train(False)
        if was_training and evaluation_modes.get() is None:
            model._paused_by_owner = True
