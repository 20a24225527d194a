"""The end of a plan: handing over the outputs, and writing the new state last and together."""

from singa_lite.cpu.kernels import copies
from singa_lite.cpu.lowering.steps import HostStep, Steps
from singa_lite.cpu.runtime.views import Block, View
from singa_lite.ir.value import Graph, Value


def output_views(graph: Graph, views: dict[Value, View], steps: Steps) -> list[View]:
    """Each output in a block that the caller can keep, copied there if it is part of another."""
    inputs = {views[value].block for value in graph.inputs}
    results: dict[Value, View] = {}
    for value in dict.fromkeys(graph.outputs):
        view = results[value] = views[value]
        borrowed = view.block in inputs or view.block.contents is not None
        if borrowed or view.block.nbytes > 2 * view.size * view.dtype.itemsize:
            results[value] = view.like()
            steps += copies.copy(view, results[value])
    return [results[value] for value in graph.outputs]


def commit_state(
    graph: Graph, views: dict[Value, View], steps: Steps, outputs: list[View]
) -> dict[Block, Block]:
    """Add the steps that write the state. Returns the blocks that can be the state's own instead.

    Nothing is written before the last step that can fail, so a failed run changes nothing.
    """
    state = {views[old].block for old in graph.updates}
    updates = {}
    for old, new in graph.updates.items():
        updates[old] = views[new]
        if views[new].block in state:  # As in a swap: it must be read before it is overwritten.
            updates[old] = views[new].like()
            steps += copies.copy(views[new], updates[old])

    first_use: dict[Block, int] = {}
    last_use: dict[Block, int] = {}
    for position, step in enumerate(steps):
        for view in step.views():
            first_use.setdefault(view.block, position)
            last_use[view.block] = position
    risky = [i for i, step in enumerate(steps) if isinstance(step, HostStep) or step.explain]
    taken = {view.block for view in outputs} | {views[value].block for value in graph.inputs}

    def can_overwrite(old: View, new: View) -> bool:
        whole = new.same_places(old) and new.block.nbytes == old.block.nbytes
        if not whole or new.block in taken or new.block.contents is not None:
            return False
        written, last_read = first_use.get(new.block, -1), last_use.get(old.block, -1)
        if written <= max(risky, default=-1) or last_read > written:
            return False
        launch = steps[written]
        return last_read < written or (old.block, new.block) in launch.overwrites()

    merged = {}
    for old, source in updates.items():
        if can_overwrite(views[old], source):
            merged[source.block] = views[old].block
            taken.add(source.block)
        else:
            steps += copies.copy(source, views[old])
    return merged
