"""Runs a command on the simulated card: python -m tests.support.simulated_gpu [--dry] COMMAND..."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import simulated_gpu

CARDS = {"t4": simulated_gpu.T4, "rtx4090": simulated_gpu.RTX_4090, "h100": simulated_gpu.H100}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--card", choices=CARDS, default="h100")
parser.add_argument("--mib", type=int, help="the card's memory, if not its own")
parser.add_argument("--count", type=int, default=1, help="devices, one for each rank")
parser.add_argument("--dry", action="store_true", help="compute nothing, to see the memory at full size")
parser.add_argument("--compiled", action="store_true", help="also build and launch Triton's real binaries")
parser.add_argument("command", nargs=argparse.REMAINDER)
args = parser.parse_args()

card = CARDS[args.card]
card = card._replace(mib=args.mib or card.mib)
with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    simulated_gpu.build(folder)
    variables = simulated_gpu.environment(folder, card, count=args.count, dry=args.dry, compiled=args.compiled)
    sys.exit(subprocess.call(args.command, env=os.environ | variables))
