"""Whether its gradient is what sets a failing group apart from those that solve the task."""

import math

from longlag.report.analyse.configs import group_by
from longlag.report.analyse.summary import Reach
from longlag.report.text import counted, listed, power

# In log10: the share of the gradient below which it has vanished, the growth above which it has exploded,
# and the gap between two cells that counts as a difference.
VANISHED, EXPLODED, GAP = -3.0, 3.0, 2.0


def explanations(good: dict[str, Reach], bad: dict[str, Reach]) -> list[str]:
    """Sentences on the `bad` groups, which do not solve the task. Both arguments are by name."""
    causes = {name: _cause(own, good) for name, own in bad.items()}
    lines = []
    for names in group_by(causes, causes.get):
        claim, moments = causes[names[0]]
        facts = []
        for moment in moments:
            factors = _factors([getattr(bad[name], moment) for name in names])
            facts.append(f"{factors} {moment} training{_against(good, moment)}")
        back = counted(min(bad[name].lag for name in names), "step")
        evidence = f" Going back {back} multiplies it by {listed(facts)}." if facts else ""
        lines.append(claim.format(listed(names)) + evidence)
    return sorted(filter(None, lines), key=lambda line: not line.startswith("Why"))


def _cause(own: Reach, good: dict[str, Reach]) -> tuple[str, tuple[str, ...]]:
    """A claim with a place for names, and the moments that show it.

    The last probe is no evidence, because learning a task shapes the gradient.
    """
    values = {"before": own.before, "during": own.during}
    faults = [moment for moment, value in values.items() if value < VANISHED or value > EXPLODED]
    if not faults:
        # A run that ended before its second probe, as a diverging one does, shows nothing of its training.
        sound = "The gradient does not explain {}: it neither vanishes nor explodes."
        return "" if math.isnan(own.during) else sound, ()

    def stands_out(moment: str) -> bool:
        sign, others = math.copysign(1, values[moment]), _measured(good, moment).values()
        return bool(others) and all(sign * values[moment] > sign * other + GAP for other in others)

    telling = tuple(filter(stands_out, faults))
    moments = telling or tuple(faults)
    verbs = " and then ".join(dict.fromkeys("vanishes" if values[m] < 0 else "explodes" for m in moments))
    if telling:
        return f"Why: the gradient of {{}} {verbs}.", moments
    if any(_measured(good, moment) for moment in moments):
        return f"The gradient of {{}} {verbs}, but so it does where the task is solved.", moments
    return f"A possible cause: the gradient of {{}} {verbs}.", moments


def _measured(reaches: dict[str, Reach], moment: str) -> dict[str, float]:
    return {name: value for name in reaches if not math.isnan(value := getattr(reaches[name], moment))}


def _against(good: dict[str, Reach], moment: str) -> str:
    if not (values := _measured(good, moment)):
        return ""
    return f" (against {_factors([*values.values()])} in {listed([*values], 2)})"


def _factors(logs: list[float]) -> str:
    return " to ".join(dict.fromkeys([power(min(logs)), power(max(logs))]))
