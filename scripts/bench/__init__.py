"""`halfstep bench NAME`: benchmarks that time halfstep beside the alternatives."""

import argparse
import importlib

# Each is a module of this package with a `main(argv)`, imported only when it is asked for.
BENCHMARKS = {
    "conv": "what ops.conv=auto chooses on this GPU, with both timings of every layer shape",
    "copies": "the time and memory to find copies of training images, up to ImageNet's size",
    "index": "the time and memory to open a cached index, at ImageNet's size and ten times that",
    "kill": "kills a run at random moments, and compares its end with an uninterrupted one's",
    "soak": "memory and open files over 5,000 steps",
    "loader": "images a second on one core, beside torchvision and DALI",
    "ops": "each fused op beside stock PyTorch, torch.compile, apex and Liger-Kernel",
    "recipe": "a whole run's time on this machine, projected from a few steps at each size",
    "step": "the whole training step beside stock loops, and with each fusion switched off",
    "traffic": "a step's bytes, launches and host reads, counted without a GPU",
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="halfstep bench",
        description="Times halfstep beside the alternatives.",
        epilog="`halfstep bench NAME --help` lists a benchmark's options.",
    )
    names = parser.add_subparsers(dest="name", title="benchmarks", required=True)
    for name, summary in BENCHMARKS.items():
        names.add_parser(name, help=summary, add_help=False)
    name = parser.parse_args(argv[:1]).name
    return importlib.import_module(f".{name}", __name__).main(argv[1:])
