"""Run random programs with a run-once part and with forks, however little those gain.

Every other input counts as a weight:

    python split_plans.py FIRST LAST [products | loops]
"""

import sys

import random_graphs
import random_loops
import random_products

from singe.compiler import cached_results, pipeline, program, program_image, verify
from singe.compiler.cpu import forks, run_once


def with_weights(self, graph, target, evaluator, _=(), *, init=program.NativeCode.__init__, **rest):
    count = len(graph.arguments)
    init(self, graph, target, evaluator, range(len(graph.outputs) % 2, count, 2), **rest)


if __name__ == "__main__":
    run_once._COST_OF_A_LOOKUP = forks._MEETING = forks._BRIEF = 0
    program_image.key_of = lambda *args, key_of=program_image.key_of: f"split-{key_of(*args)}"
    program.NativeCode.__init__ = with_weights
    pipeline.observers.append(verify.verify_pass)
    cached_results._PATIENCE = sys.maxsize
    kinds = {"products": random_products, "loops": random_loops}
    check = (kinds[sys.argv[3]] if sys.argv[3:] else random_graphs).check
    sys.exit(random_graphs.search(*map(int, sys.argv[1:3]), check) > 0)
