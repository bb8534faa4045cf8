"""The batches of an epoch whose order is the loader's own: in order, shuffled, or shuffled in blocks."""

import time
from contextlib import ExitStack, closing

from rondel.data.disk_waits import DiskWatch
from rondel.data.options import Batches, Marks
from rondel.data.order import Blocks, EpochPlan, Step
from rondel.data.read_ahead import ReadAhead
from rondel.data.source import Source
from rondel.text.messages import say_once


def planned_batches(source: Source, plan: EpochPlan, epoch: int, start: int, saved: Marks) -> Batches:
    """A position counts the samples that all ranks have taken."""
    steps, marks = plan.steps(start), {}
    if not plan.steps(0) and plan.length and plan.drop_last:
        say_once(f"drop_last leaves no batch: {plan.length} samples, {steps.step} a step over all ranks")
    with ExitStack() as stack:
        ahead = None
        if plan.blocks:
            blocks = Blocks(**saved) if saved else plan.blocks  # an epoch ends as it began
            plan, marks = plan._replace(blocks=blocks), blocks._asdict()
            ahead = ReadAhead(source.reader, plan, blocks, epoch, mapping=not source.options.num_workers)
            stack.enter_context(closing(ahead))
        watch = DiskWatch() if plan.shuffle and not ahead else None
        for position in steps:
            began, step = time.perf_counter(), Step(plan, epoch, position)
            if ahead:
                ahead.reach(position)
            batch = source.read(plan, step, Step.onward)
            if watch:
                watch.count(source, time.perf_counter() - began, plan.batch_size)
            yield batch, min(position + steps.step, plan.length), marks
            del batch
