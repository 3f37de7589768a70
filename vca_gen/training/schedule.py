"""The one owner of a run's length: how far the run is, where it ends, and all that depends on that."""

import bisect
import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from vca_gen.models.config import ModelConfig
from vca_gen.runtime.graphs import CALLS_UNTIL_STEADY
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.settings.base import Settings
from vca_gen.training.config import RunConfig

log = logging.getLogger(__name__)

_FEWEST_TIMED_STEPS = 4
# The length is fixed after the first share of the time if the speed is known by then, and at the second in any case.
_SHARE_BEFORE_FIXING, _SHARE_BY_WHICH_FIXED = 0.1, 0.4
# This share of the time that is left stays spare, so that a slower stretch need not change a length that is fixed.
_SPARE_SHARE = 0.08


class ScheduleRecord(Settings):
    """What a checkpoint keeps of its schedule."""

    length: int | None = None
    """The steps that the run was first given. None while a time limit has yet to decide them."""
    is_timed: bool = False
    """Whether the run began under a time limit. Only then does its length follow the clock."""
    limits: tuple[int, float | None] | None = None
    """The most steps and minutes that were asked for."""
    planned_minutes: float | None = None
    """The automatic plan's time for each start, for as long as the user gives no length."""
    early_end: int | None = None
    """The last step of a run that was stopped early, once it has ended its route and its rate's fall."""


def milestones_of(config: RunConfig, length: int) -> dict[str, int]:
    """The default `decay_steps` and `route_until` of a run of that length, where it uses them."""
    steps = {}
    if config.lr_schedule != "constant":
        steps["decay_steps"] = length
    if config.route:
        steps["route_until"] = max(1, length * 4 // 5)
    return steps


class Pace:
    """The time of a run's steps, without that of the work between them. A step's work is 1 if it is routed, or if the
    run has no route, and more for a dense step of a routed run."""

    def __init__(self) -> None:
        self.expected = 0.0
        """The seconds for one unit of work, until enough steps have been timed."""
        self.warm_up_seconds = 0.0
        self._aside = self._mark = self._seconds = self._work = 0.0
        self._slowest, self._count, self._untimed = (0.0, 0.0), 0, 0

    def start(self, untimed_steps: int) -> None:
        self._mark, self._untimed = self.clock(), untimed_steps

    def clock(self) -> float:
        """Seconds that pass only during training steps."""
        return time.monotonic() - self._aside

    def set_aside(self, seconds: float) -> None:
        self._aside += seconds

    def count_step(self, work: float) -> None:
        now = self.clock()
        seconds, self._mark = now - self._mark, now
        if self._untimed:
            self._untimed, self.warm_up_seconds = self._untimed - 1, self.warm_up_seconds + seconds
            return
        self._seconds, self._work, self._count = self._seconds + seconds, self._work + work, self._count + 1
        self._slowest = max(self._slowest, (seconds, work))

    @property
    def is_warm(self) -> bool:
        """Whether the steps that load, compile or capture are over."""
        return not self._untimed

    @property
    def is_known(self) -> bool:
        return self._count >= _FEWEST_TIMED_STEPS

    @property
    def seconds_each(self) -> float:
        """The mean for one unit of work. The slowest step is left out, since one stall says nothing of the rest."""
        if not self.is_known:
            return self.expected
        return (self._seconds - self._slowest[0]) / (self._work - self._slowest[1])


class Schedule:
    """A run's steps, from `step` to `end`, with its learning rate and its routing.

    The cosine and the route follow the length that the run was first given, so extending a run changes no step that
    it has taken. A run that begins under a time limit fixes that length once its speed is known, and brings it forward
    if the machine then slows down. Each checkpoint records it, and a resumed run goes on from that record.

    A linear fall differs: where a run is given another length, or more time after its end, the fall moves to the new
    end. The rate may then rise again.

    Args:
        config: The settings, in which `decay_steps` and `route_until` are empty unless the user gave them.
        most: The most steps to take in all.
        step: The steps taken so far.
        earlier: The record of the checkpoint that is resumed, or else of a new run.
        recorded: That checkpoint's values of `decay_steps` and `route_until`.
    """

    def __init__(
        self, config: RunConfig, model: ModelConfig, most: int, step: int, earlier: ScheduleRecord,
        recorded: Mapping[str, Any] | None,
    ) -> None:  # fmt: skip
        self.step = self.first_step = step
        self.most = self.end = most
        self.is_timed, self.length, self.planned_minutes = earlier.is_timed, earlier.length, earlier.planned_minutes
        self.minutes = config.max_minutes or earlier.planned_minutes
        usual = {name: own for name, own in milestones_of(config, most).items() if getattr(config, name) is None}
        self.milestones: dict[str, Any] = usual if recorded is None else {name: recorded.get(name) for name in usual}
        """Those of `decay_steps` and `route_until` that follow the length."""
        self._early_end = earlier.early_end if step < (earlier.early_end or 0) and config.patience else None
        self._has_ended = recorded is not None and all((own or 0) <= step for own in self.milestones.values())
        has_a_new_end = self._has_ended or earlier.limits != (most, self.minutes)
        if (
            config.lr_schedule == "linear"
            and "decay_steps" in usual
            and has_a_new_end
            and step < most
            and not self._early_end
        ):
            self.milestones["decay_steps"], self.is_timed = most, bool(self.minutes)
            self.length = None if self.is_timed else self.length
        self._config = config.model_copy(update=self.milestones)
        self._follows_the_clock = self.is_timed and step < (self.length or math.inf)
        self._needs_its_length = self._follows_the_clock and bool(usual or config.posthoc_ema)
        if self._follows_the_clock and self.length and earlier.limits == (most, self.minutes):
            self.end = self.length
        self.end = min(self.end, self._early_end or self.end)
        # A routed block sees a quarter of the tokens.
        self._dense_work = model.depth / (model.depth - 0.75 * len(model.routed_blocks)) if config.route else 1.0
        self.pace, self.deadline, self._began, self._compiles = Pace(), math.inf, 0.0, False
        self.side_seconds: Callable[[int], float] = lambda end: 0.0
        """The time that the callbacks would still take if the run ended at a step."""

    @property
    def is_last(self) -> bool:
        return self.step == self.end

    @property
    def is_over(self) -> bool:
        return self.step >= self.end

    def lr_at(self, step: int) -> float:
        return self._config.lr_at(step)

    def is_routed(self, step: int) -> bool:
        return self._config.route and step < (self._config.route_until or math.inf)

    def ends_one_of(self, parts: int) -> bool:
        """Whether this step ends one of about that many equal parts of the run. Until a time limit has decided the
        length, those are the powers of two."""
        length = self.length if self.is_timed else self.most
        return self.step % max(1, length // parts) == 0 if length else self.step.bit_count() == 1

    def record(self) -> ScheduleRecord:
        return ScheduleRecord(
            length=self.length,
            is_timed=self.is_timed,
            limits=(self.most, self.minutes),
            planned_minutes=self.planned_minutes,
            early_end=self._early_end,
        )

    def start(self, deadline: float, compiles: bool) -> None:
        """Starts the clock of the steps. All work must be over at `deadline`, which is by `time.monotonic`."""
        self.deadline, self._began, self._compiles = deadline, time.monotonic(), compiles
        self.pace.start(CALLS_UNTIL_STEADY if compiles else 1)

    def advance(self) -> None:
        self.pace.count_step(1.0 if self.is_routed(self.step) else self._dense_work)
        self.step += 1
        if self.is_last and self.length is None:
            self.length = self.step

    def stop(self) -> None:
        """Ends the run early: now, or a quarter later if it has yet to end its route or its rate's fall."""
        if self._early_end:
            return
        had_ended = self._has_ended and self.step == self.first_step
        if had_ended or all((step or 0) <= self.step for step in self.milestones.values()):
            self.end = self.step
            return
        self.end = self._early_end = min(self.end, self.step + math.ceil(self.step / 4))
        self._bring_milestones_forward()
        log.info("The samples no longer improve, so the run's schedules now end at step %s.", f"{self.end:,}")

    def _bring_milestones_forward(self) -> None:
        self.milestones = self._milestones_for(self.end)
        self._config = self._config.model_copy(update=self.milestones)

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def _milestones_for(self, end: int) -> dict[str, int]:
        """The milestones if the run were to end there. They only ever come forward, and never into the past."""
        if not (self._follows_the_clock or self._early_end):
            return self.milestones
        usual = milestones_of(self._config, end)
        return {name: own and min(own, max(usual[name], self.step)) for name, own in self.milestones.items()}

    def seconds_until(self, end: int) -> float:
        """The time that all of the work still to come would take if the run ended at that step."""
        routed, seconds = 0, self.side_seconds(end)
        if self._config.route:
            dense_from = self._milestones_for(end).get("route_until") or self._config.route_until or end
            routed = max(0, min(end, dense_from) - self.step)
            if self._compiles and self.step <= dense_from < end:
                seconds += self.pace.warm_up_seconds  # Dense steps are compiled anew.
        return seconds + self.pace.seconds_each * (routed + self._dense_work * (end - self.step - routed))

    def last_step_within(self, seconds: float) -> int:
        """The furthest step at which the run could end in that time, and at least the next."""
        ends = range(self.step + 1, self.end + 1)
        return self.step + max(1, bisect.bisect_right(ends, seconds, key=self.seconds_until))

    def _needs_revision(self) -> bool:
        """Whether, by this rank's clock, the end must be fixed or brought forward before the next step."""
        left = self.seconds_left()
        if self.seconds_until(self.step + 2) > left:
            return True
        if not self._needs_its_length:
            return False
        if self.length is None:
            used = 1 - left / (self.deadline - self._began)
            return used > (_SHARE_BEFORE_FIXING if self.pace.is_known else _SHARE_BY_WHICH_FIXED)
        return self.pace.is_known and self.seconds_until(self.end) > left

    def keep_to_the_deadline(self, processes: Processes) -> None:
        """Where it is time to, ends the run at the step that the slowest rank's clock allows. Every rank takes part."""
        if self.deadline == math.inf or self.step + 1 >= self.end or processes.any(self._needs_revision()) == [False]:
            return
        self.end = min(processes.gather(self.last_step_within((1 - _SPARE_SHARE) * self.seconds_left())))
        if self._follows_the_clock:
            self.length = min(self.end, self.length or self.end)
            self._bring_milestones_forward()
        if self.end < self._config.warmup_steps:
            log.warning("The time allows only %d steps, so the run ends within its --warmup-steps.", self.end)
        if self._needs_its_length:
            log.info("The time allows %s steps, and the run's schedules now end there.", f"{self.end:,}")
