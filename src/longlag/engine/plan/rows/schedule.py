"""Orders a step into stages: first what mixes columns, then the element-wise work that follows from it."""

from dataclasses import dataclass, field

from longlag.engine.graph import Node, ancestors, consumers, mixes_elements
from longlag.engine.plan.rows.plan import Pass


@dataclass
class Stage:
    mixed: list[Node] = field(default_factory=list)
    """Products, reductions and moves of what earlier stages computed."""
    elementwise: list[Node] = field(default_factory=list)


def schedule(step: Pass) -> list[Stage]:
    """Products run as early as they can, to share stages; the rest as late, so that little is stored."""
    roots = step.roots()
    nodes = ancestors(roots)
    level: dict[Node, int] = {}
    for node in nodes:
        level[node] = max((level[arg] for arg in node.args), default=0) + mixes_elements(node)
    users = consumers(nodes)
    for node in reversed(nodes):
        if node.args and node not in roots and not mixes_elements(node):
            level[node] = min(level[user] - mixes_elements(user) for user in users[node])
    stages = [Stage() for _ in range(max(level.values(), default=0) + 1)]
    for node in nodes:
        if node.args:
            stage = stages[level[node]]
            (stage.mixed if mixes_elements(node) else stage.elementwise).append(node)
    return stages


def for_input_only(step: Pass) -> set[Node]:
    """The nodes of a backward step that can be skipped when the input needs no gradient."""
    return set(ancestors(step.roots())) - set(ancestors(node for _, node in (*step.carried, *step.kept)))
