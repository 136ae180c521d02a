"""Tiles in a launch for each stage of each step, so that no program ever waits for another.

A launch receives a stage's operands, computes it, and sends those of the next. Each thread leaves the values
that it will need again in `work`. The first launch only starts the first step.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from longlag.engine.gpu.rows.wide.tiles import TilesWriter
from longlag.engine.plan.rows.schedule import Stage, schedule


class LaunchesWriter(TilesWriter):
    def scheduled(self) -> list[Stage]:
        stages = schedule(self.step)
        return stages if len(stages) > 1 else [*stages, Stage()]  # a step takes at least one launch

    def write_samples(self) -> None:
        write, last = self.write, len(self.stages) - 1
        self.launches = last
        self._places: dict[str, int] = defaultdict(itertools.count().__next__)
        state = [name for name, *_ in self.state()]
        self.write_tile("tl.program_id(1)")
        write(
            f"steps, i, stage = time, (launch + {last - 1}) // {last} - 1, (launch + {last - 1}) % {last} + 1"
        )
        write(
            f"spill = work + 2 * tl.num_programs(1) * {self.exchange.floats} + thread",
            f"spill += (tl.program_id(1) * {self.layout.programs} + program) * {self.threads}",
            f"pitch = tl.num_programs(1).to(tl.int64) * {self.layout.programs * self.threads}",
        )
        self._restore(state)
        with write.block("if launch == 0"):
            self.write_first_state()
        for stage in range(1, last + 1):
            with write.block(f"if (launch > 0) & (stage == {stage})"):
                self.load_matrices(stage)
                self._enter("i")
                self._restore(self._passed_to(stage))
                self.streams.write_stores(self.write_stage(stage))
                if stage < last:
                    self._leave_for(stage + 1)
                else:
                    self.write_new_state()
        with write.block(f"if (stage == {last}) & (i + 1 < time)"):
            self._enter("i + 1")
            self.streams.write_stores(self.write_stage(0))
            self._save(state)
            self._leave_for(1)
        with write.block(f"if (stage == {last}) & (i + 1 == time)"):
            self.write_last_state()
        self.work_floats += len(self._places) * self.layout.programs * self.threads

    def _enter(self, step: str) -> None:
        self.streams.write_start(step)
        self.write_step_start()
        self.exchange.write_half(step)

    def _leave_for(self, stage: int) -> None:
        self.write_send(stage)
        self._save(self._passed_to(stage, since=stage - 1))

    def _passed_to(self, stage: int, since: int = 0) -> list[str]:
        """The values of earlier stages that this one or a later one may read."""
        later = [node for each in self.stages[stage:] for node in (*each.mixed, *each.elementwise)]
        needed = {*(arg for node in later for arg in node.args), *(node for _, node in self.step.carried)}
        earlier = [node for each in self.stages[since:stage] for node in (*each.mixed, *each.elementwise)]
        return [self.name(n, slot) for n in earlier if n in needed for slot in range(self.slots(n.width))]

    def _save(self, names: Iterable[str]) -> None:
        self.write(*(f"tl.store(spill + {self._places[name]} * pitch, {name})" for name in names))

    def _restore(self, names: Iterable[str]) -> None:
        self.write(*(f"{name} = tl.load(spill + {self._places[name]} * pitch)" for name in names))
