"""Small datasets, real processes, and reading a run's files back."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from halfstep import engine
from halfstep.data.batches import Batch
from halfstep.data.crop_buffer import CropWriter
from halfstep.engine import Callback
from halfstep.models.resnet import Architecture

ROOT = Path(__file__).parents[2]
SMALL_RESNET = Architecture((1, 1, 1, 1), bottleneck=False, stem_width=8)
COLOURS = {"blue": (30, 30, 200), "green": (30, 200, 30), "red": (200, 30, 30)}

_reservations = []


def write_class_folders(root, train=(16, 16, 16), val=(5, 4, 4)):
    rng = np.random.default_rng(0)
    for split, counts in {"train": train, "val": val}.items():
        for (name, colour), count in zip(COLOURS.items(), counts, strict=True):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = rng.normal(colour, 30, (rng.integers(30, 60), rng.integers(30, 60), 3))
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / split / name / f"{name}{number}.jpg")
    return root


def small_resnet_site(folder, patch=""):
    """A folder for PYTHONPATH. It gives every `train.py` the small ResNet, and runs `patch` there first."""
    lines = [
        "atexit.register(gc.freeze)",  # collecting all of torch at exit takes a second
        "sys.path.insert(0, os.path.dirname(script))",
        "from halfstep.models.resnet import ARCHITECTURES, Architecture",
        f"ARCHITECTURES['resnet18'] = {SMALL_RESNET}",
        *patch.splitlines(),
    ]
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(
        "import atexit, gc, os, sys\nif (script := sys.argv[0]).endswith('train.py'):\n    " + "\n    ".join(lines)
    )
    return str(folder)


def random_batch(device, images=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.randint(256, (images, 32, 32, 3), dtype=torch.uint8, generator=generator)
    return Batch(pixels.to(device), torch.randint(10, (images,), generator=generator).to(device))


def random_crops(device, images=4, seed=0):
    """Like `random_batch`, for the device to resize. Each seed has other sizes and flips."""
    rng, writer = np.random.default_rng(seed), CropWriter(images, 32)
    for image in range(images):
        shape = (*rng.integers(8, 64, size=2), 3)
        writer.write(image, rng.integers(256, size=shape, dtype=np.uint8), *rng.integers(2, size=2))
    return Batch(writer.finish().to(device), torch.from_numpy(rng.integers(10, size=images)).to(device))


def tiny_run(root, folder):
    return [
        "model=resnet18",
        "model.zero_init_residual=true",
        "device=cpu",
        "data=folder",
        f"data.root='{root}'",
        "data.image_size=24",
        "data.workers=0",
        "train.batch_size=12",
        "train.epochs=2",
        "optim.schedule=cosine",
        "precision.initial_scale=1024",
        f"run.dir='{folder}'",
    ]


def train(*overrides):
    """Runs in this process, and returns the result."""
    return engine.train(overrides)


class At(Callback):
    """Calls `action` with the run when `step` is logged, which is before its evaluation and its save."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_log(self, run, scalars):
        if run.step == self.step:
            self.action(run)


def start(*arguments, cwd=None, env=None, ranks=1, launcher=()):
    """Starts `python ARGUMENTS`, under torchrun if there are several ranks."""
    if ranks > 1 and not launcher:
        launcher = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    torchrun = ["-m", "torch.distributed.run", *launcher] if launcher else []
    return subprocess.Popen(
        [sys.executable, *torchrun, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_step(process, step):
    for line in process.stdout:
        if line.startswith(f"step {step}/"):
            return psutil.Process(process.pid)
    raise AssertionError(process.stderr.read())


def finish(process, code=0):
    try:
        stdout, stderr = process.communicate(timeout=400)
    finally:
        process.terminate()
    assert process.returncode == code, stdout + stderr
    return subprocess.CompletedProcess(process.args, code, stdout, stderr)


def halfstep(*arguments, code=0, **options):
    return finish(start(ROOT / "__main__.py", *arguments, **options), code)


def free_port():
    """It stays bound, so that nothing else is given it, and is not listened on, so that torchrun can bind it too."""
    _reservations.append(reservation := socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation.getsockname()[1]


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def metrics_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def checkpoint_of(folder, name="last"):
    return torch.load(folder / "checkpoints" / f"{name}.pt", weights_only=True)


def events_of(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder)).Reload()
