"""The training loop. It takes steps until the schedule's end, and gives each callback its turns between them."""

import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager

from vca_gen.diffusion.objective import Batch
from vca_gen.runtime.errors import Interrupted, UserError
from vca_gen.runtime.processes import Processes
from vca_gen.training.callbacks.base import Callback
from vca_gen.training.schedule import Schedule
from vca_gen.training.step import TrainStep


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Yields the list of signals received. Launchers repeat a signal, so a second one does not cut the save short."""
    received: list[int] = []
    # Python lets only the main thread set handlers.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _give_turns(callbacks: Sequence[Callback]) -> None:
    """Runs each callback that is due, in order. One that ends the run makes earlier ones due, so after each turn
    the search starts again from the first."""
    while callback := next((each for each in callbacks if each.is_pending()), None):
        callback.take_turn()


def _stop(callbacks: Sequence[Callback], processes: Processes, problem: UserError | None, signals: list[int]) -> None:
    """Lets the callbacks keep what there is, and raises the reason on every rank."""
    problems = [each for each in processes.gather(problem) if each]
    numbers = [number for own in processes.gather(signals) for number in own]
    advice = " ".join(filter(None, [callback.on_stop(problems) for callback in callbacks]))
    if numbers:
        raise Interrupted(advice, numbers[0])
    raise UserError(f"{problems[0]} {advice}".strip())


def run_loop(
    take_step: TrainStep,
    batches: Generator[Batch, None, None],
    schedule: Schedule,
    callbacks: Sequence[Callback],
    processes: Processes,
) -> None:
    """Trains from the schedule's step to its end. Every rank runs it, and they agree on all that a clock decides."""
    between_steps = [each for each in callbacks if not each.closes_the_run]
    with _stop_requests() as signals, closing(batches):
        _give_turns(between_steps)  # What a kill left undone.
        while not schedule.is_over:
            schedule.keep_to_the_deadline(processes)
            problem = None
            try:
                batch = next(batches)
            except UserError as error:
                problem = error
            must_stop, *overdue = processes.any(
                bool(problem or signals), *(each.is_overdue() for each in between_steps)
            )
            if must_stop:
                _stop(callbacks, processes, problem, signals)
            for callback, is_overdue in zip(between_steps, overdue, strict=True):
                if is_overdue:
                    callback.take_turn()

            take_step(schedule.step, batch)
            schedule.advance()
            _give_turns(between_steps)
    _give_turns(callbacks)
