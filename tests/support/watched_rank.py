"""`python -m tests.support.watched_rank FLAGS` is `moeserve serve`, with a log of how each step ran."""

import json
import os
import sys
import warnings

MARK = "WATCHED "


def steps_in(log):
    return [json.loads(line.partition(MARK)[2]) for line in log.splitlines() if MARK in line]


def host_reads(work):
    """Where `work` waits for the GPU."""
    import torch

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        work()
        torch.cuda.set_sync_debug_mode("default")
    return [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]


def serve(child):
    import torch

    from moeserve.engine import rank
    from tests.support.graphs import counting_replays

    take_steps = rank.take_steps

    def take_watched_steps(runner, *arguments):
        forward = runner.forward
        assert host_reads(torch.ones(1, device=runner.device).item)

        def watched(plan, shape):
            replays.clear()
            reads, mixed = host_reads(lambda: forward(plan, shape)), bool(plan.chunks and plan.decode_slots)
            step = {"rank": child.index, "mixed": mixed, "replays": replays.total(), "reads": reads}
            os.write(2, f"{MARK}{json.dumps(step)}\n".encode())

        runner.forward = watched
        with counting_replays(runner) as replays:
            take_steps(runner, *arguments)

    rank.take_steps = take_watched_steps
    rank.serve(child)


if __name__ == "__main__":
    from moeserve.cli.serve import main

    sys.exit(main(sys.argv[1:], "tests.support.watched_rank:serve"))
