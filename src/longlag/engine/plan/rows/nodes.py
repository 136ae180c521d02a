"""The operations that a row plan adds to a trace's. Every node is one row, and a reduction gives one column.

| op | attr | value |
|---|---|---|
| `input`, `state`, `next`, `saved` | offset | columns of the input, the old or new state, or the tape |
| `d_output`, `d_state` | offset | the gradient that arrives at the output or the new state |
| `one` | | the single column that multiplies a bias |
| `spread` | | a row from one column |
| `slice`, `cat` | `slice`: offset | only until the rows are cut into pieces |
"""

from collections.abc import Sequence

from longlag.engine.graph import Node, product, row
from longlag.engine.plan.derivative import Rule, max_rule

ONE = row("one", 1)
# A row made of more runs of columns than this is gathered by a table.
MOST_RUNS = 16


def spread(node: Node, width: int) -> Node:
    return node if width == 1 else row("spread", width, [node])


def cat(nodes: Sequence[Node]) -> Node:
    return nodes[0] if len(nodes) == 1 else row("cat", sum(node.width for node in nodes), nodes)


RULES: dict[str, Rule] = {
    "spread": lambda g, y, a: (row("sum", 1, [g]),),
    "sum": lambda g, y, a: (spread(g, a.width),),
    "max": max_rule(lambda value, y: spread(value, y.args[0].width)),
    "product": lambda g, y, *args: [product([(g, matrix.T)]) for matrix in y.attr],
}
