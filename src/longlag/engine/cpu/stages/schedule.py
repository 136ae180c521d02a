"""Orders a stage's step into loop nests, each over one shape, and decides what is stored between them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from longlag.engine import tables
from longlag.engine.graph import MOVES, Indices, Node, Shape, ancestors, terms
from longlag.engine.plan.arithmetic import COSTLY
from longlag.engine.plan.stages.shapes import is_view

REDUCING = ("sum", "max", "dot")


class Store(NamedTuple):
    """`address[table] = node`, or `+=`."""

    node: Node
    address: str
    table: Indices
    add: bool = False


@dataclass
class Nest:
    stores: list[Store] = field(default_factory=list)
    reductions: list[Node] = field(default_factory=list)
    loaded: set[Node] = field(default_factory=set)
    """The element-wise nodes that an earlier nest has stored."""

    @property
    def operands(self) -> list[Node]:
        return [
            *(store.node for store in self.stores),
            *(arg for node in self.reductions for arg in node.args),
        ]


class Copy(NamedTuple):
    """`store`, of a node that is in memory, by a table that has no strides."""

    store: Store
    taken: Indices


class Schedule:
    """`homes` has the address of each leaf but `read`, and gains that of every value that is stored."""

    def __init__(
        self, results: Sequence[Store], homes: dict[Node, str], allocate: Callable[[int], str]
    ) -> None:
        self.homes, self._allocate = homes, allocate
        self.cleared: list[Node] = []
        self._nests: dict[tuple[int, Shape], Nest] = defaultdict(Nest)
        self._copies: dict[int, list[Copy]] = defaultdict(list)
        self._ready: dict[Node, int] = {}
        """The first level of nests that can compute or load each node."""
        self._stored: dict[Node, int] = {}
        """The first level at which a node is in memory."""
        pending = []
        for store in results:
            in_order = tables.strides(store.table) == tables.strides(tables.places(store.node.shape))
            if (
                in_order
                and not store.add
                and store.node.args
                and not is_view(store.node)
                and store.node not in homes
            ):
                homes[store.node] = f"{store.address} + {store.table.flat[0]}".removesuffix(" + 0")
            else:
                pending.append(store)
        for node in ancestors(store.node for store in results):
            self._place(node)
            if node in homes:
                self._in_memory(node)
        for store in pending:
            self._store(store)
        self._keep_shared_values()

    def steps(self) -> list[Nest | Copy]:
        steps: list[tuple[int, Nest | Copy]] = [(level, nest) for (level, _), nest in self._nests.items()]
        steps += [(level, copy) for level, copies in self._copies.items() for copy in copies]
        return [step for _, step in sorted(steps, key=lambda pair: pair[0])]

    def _home(self, node: Node) -> str:
        if node not in self.homes:
            self.homes[node] = self._allocate(node.width)
        return self.homes[node]

    def _place(self, node: Node) -> None:
        level = max((self._ready[arg] for arg in node.args), default=0)
        if is_view(node):
            self._ready[node] = self._in_memory(node.args[0])
            return
        if node.op in REDUCING:
            self._home(node)
            self._nests[level, node.args[0].shape].reductions.append(node)
            level += 1
        elif node.op == "gather":
            level = self._in_memory(node.args[0])
            self._copies[level].append(
                Copy(Store(node.args[0], self._home(node), tables.places(node.shape)), node.attr)
            )
            level += 1
        elif node.op == "scatter":
            overlap, gaps = tables.coverage(node.attr, node.width)
            self.cleared += [node] * (overlap or gaps)
            level = max(
                self._store(Store(arg, self._home(node), table, overlap)) for arg, table in terms(node)
            )
        elif node.args or node.op == "literal":
            self._ready[node] = level
            return
        self._ready[node] = self._stored[node] = level

    def _in_memory(self, node: Node) -> int:
        if is_view(node):
            return self._ready[node]
        if node not in self._stored:
            self._stored[node] = self._store(Store(node, self._home(node), tables.places(node.shape)))
        return self._stored[node]

    def _store(self, store: Store) -> int:
        """Returns the first level at which the store is done."""
        if tables.strides(store.table) is None:
            level = self._in_memory(store.node)
            self._copies[level].append(Copy(store, tables.places(store.node.shape)))
        else:
            level = self._ready[store.node]
            self._nests[level, store.node.shape].stores.append(store)
        return level + 1

    def _keep_shared_values(self) -> None:
        ordered = sorted(self._nests.items(), key=lambda item: item[0][0])
        for index, ((level, shape), nest) in enumerate(ordered):
            nest.loaded = {node for node, since in self._stored.items() if since <= level}
            later = [after for (_, other), after in ordered[index + 1 :] if other == shape]
            for node in self._worth_keeping(nest, [node for after in later for node in after.operands]):
                nest.stores.append(Store(node, self._home(node), tables.places(shape)))
                self._stored[node] = level + 1

    def _worth_keeping(self, nest: Nest, later: Sequence[Node]) -> list[Node]:
        """What a nest computes and later ones need too, unless one cheap operation gives it again."""

        def at_hand(node: Node) -> bool:
            return node in nest.loaded or not node.args or node.op in (*MOVES, *REDUCING)

        computed = {node for node in ancestors(nest.operands, at_hand) if not at_hand(node)}
        shared = computed.intersection(ancestors(later, lambda node: node in computed or at_hand(node)))
        costly = [node for node in shared if node.op in COSTLY or not all(map(at_hand, node.args))]
        return sorted((node for node in costly if node not in self._stored), key=lambda node: node.serial)
