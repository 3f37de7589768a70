"""The flags that these scripts share, and the processes that their runs take place in."""

import argparse
import multiprocessing
import os
from pathlib import Path


def parser_for(description, samples):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("folder", type=Path, help="Where the data, the judge and the runs are kept.")
    parser.add_argument("--samples", type=int, default=samples, help="Samples behind a distance.")
    parser.add_argument("--pictures", type=int, default=60_000, help="The most real pictures to take from a split.")
    parser.add_argument("--judge-steps", type=int, default=1500, help="The training steps of the judge.")
    return parser


def add_flags_of_many_runs(parser):
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="Each is a run of every kind.")
    parser.add_argument("--workers", type=int, default=cores, help="Runs at a time. With 0 they share this process.")


def results_of(work, flags, jobs):
    """What `work(flags, *job)` gives for each job. Each has a new process, so that none is slowed by another."""
    if not flags.workers:
        return [work(flags, *job) for job in jobs]
    with multiprocessing.get_context("spawn").Pool(flags.workers, maxtasksperchild=1) as pool:
        return pool.starmap(work, [(flags, *job) for job in jobs], 1)
