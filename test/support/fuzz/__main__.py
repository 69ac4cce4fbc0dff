import argparse
import collections
import faulthandler
import random
import traceback
import warnings

import torch

from . import components, layers, public, solvers
from .outcomes import mostly_refused

KINDS = [components, layers, public, solvers, components, public, public, public]


def main():
    parser = argparse.ArgumentParser(prog="fuzz")
    parser.add_argument("--calls", type=int, default=20000)
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    parser.add_argument("--verbose", action="store_true", help="print each seed, to locate a crash")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    outcomes, failures, seed = collections.Counter(), 0, options.seed
    while outcomes.total() < options.calls and failures < 20:
        faulthandler.dump_traceback_later(60, exit=True)
        if options.verbose:
            print(seed, flush=True)
        try:
            kind = KINDS[seed % len(KINDS)]
            outcomes.update(kind.run_round(random.Random(seed)))
        except Exception:
            failures += 1
            print(f"--calls 1 --seed {seed} fails:\n{traceback.format_exc()}", flush=True)
        seed += 1
    for name in sorted({name for name, _ in outcomes}):
        print(f"{name:24}{outcomes[name, True]:8} answers{outcomes[name, False]:8} errors")
    for name in mostly_refused(outcomes):
        failures += 1
        print(f"{name} refuses nearly every call")
    print(f"{outcomes.total()} calls, {failures} failures")
    raise SystemExit(failures > 0)


main()
