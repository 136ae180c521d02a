"""Tiles in one launch: the programs keep their weights in registers, and wait for each other at each stage.

The last bit of each word that they exchange is a tag that tells this step's from an older one, so a reader
just loads until all tags are right: there is no fence and no counter. At every step each program hears from
all others. None can then get two steps ahead and overwrite what another still reads.
"""

from collections.abc import Sequence

from longlag.engine.gpu.exchange import Exchange, Read
from longlag.engine.gpu.tiles import TilesWriter
from longlag.engine.graph import ONE, Node
from longlag.engine.schedule import Stage, schedule


class _Tagged(Exchange):
    def write_store(self, offset: int, plane: str, mask: str) -> None:
        word = f"tl.where({plane} == 0, fn.leading(x, tag), fn.trailing(x, tag))"
        self.write(f"ptx.publish(place, {4 * offset}, {word}, {mask})")

    def write_loads(self, loads: Sequence[str]) -> None:
        self.write(f"words = ptx.poll((tag, {', '.join(loads)}))")

    def value(self, read: Read, words: Sequence[str]) -> str:
        if isinstance(read.owner, Node):
            return f"fn.joined({words[0]}, {words[1]})"
        if self.layout.planes == 1:
            return ", ".join(words)
        return ", ".join(f"fn.joined({words[k]}, {words[4 + k]})" for k in range(4))


class ResidentWriter(TilesWriter):
    exchange_type = _Tagged

    def scheduled(self) -> list[Stage]:
        stages, layout = schedule(self.step), self.layout
        mixed = [node for stage in stages for node in stage.mixed]
        depths = {arg.width for node in mixed for arg in node.args if arg.width > 1}
        if any(node.op != "product" for node in mixed) or any(
            depth > layout.share(depth) * (layout.programs - 1) for depth in depths
        ):
            return stages
        # The last program would send nothing. This sum is only there for the others to hear from it.
        return [*stages, Stage([Node("sum", 1, (ONE,))])]

    def write_samples(self) -> None:
        for stage in range(len(self.stages)):
            self.load_matrices(stage)
        self.write("turn = 0")
        tiles = f"tl.cdiv(batch, {self.layout.samples})"
        with self.write.block(f"for tile in range(tl.program_id(1), {tiles}, tl.num_programs(1))"):
            self.write_tile("tile")
            self.write("steps = tl.max(length)")
            self.write_sequence()

    def write_send(self, stage: int) -> None:
        if stage == 1:
            self.exchange.write_half("turn")
            self.write("tag, turn = ~turn >> 1 & 1, turn + 1")
        super().write_send(stage)
