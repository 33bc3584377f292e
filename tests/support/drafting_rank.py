"""`python -m tests.support.drafting_rank FLAGS` is `moeserve serve`, always with the longest drafts.

Steps are still timed at start-up, but on a busy machine their costs could turn drafts off.
"""

import sys


def serve(child):
    from moeserve.engine import rank
    from moeserve.engine.startup import step_costs

    time_steps = step_costs.time_steps
    step_costs.time_steps = lambda runner: time_steps(runner)[:0]
    rank.serve(child)


if __name__ == "__main__":
    from moeserve.cli.serve import main

    sys.exit(main(sys.argv[1:], "tests.support.drafting_rank:serve"))
