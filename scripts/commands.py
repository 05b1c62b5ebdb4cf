"""The commands, and the help that argparse does not make: `halfstep`'s own, and that of `train` and `eval`."""

import importlib

from halfstep.engine.config.help import outline

COMMANDS = {
    "train": "train a model, or resume a run",
    "eval": "score weights on a validation split",
    "predict": "classify images",
    "export": "write weights as safetensors or ONNX",
    "compare": "one table of runs: what differs, top-1 and speed",
    "parity": "test whether the fused and reference paths reach the same top-1",
    "check-data": "decode a dataset, and report its classes and bad files",
    "pack": "write a dataset as WebDataset shards: as it is, shrunk or raw",
    "bench": "time halfstep beside the alternatives",
    "doctor": "check and time everything on this machine's GPU",
    "help": "explain a command, a key, a section or a group",
}

_OVERVIEW = """\
usage: halfstep COMMAND [ARGUMENTS]
       halfstep [KEY=VALUE...]       the same as `halfstep train`
       halfstep --version

Trains ResNet50, ResNeXt101 and their relatives in fp16 on fused ops.

commands:
{commands}

examples:
  halfstep train                     a short demo, on generated images
  halfstep train experiment=resnet50_fp16 data.root=/data/imagenet
  halfstep eval runs/NAME

{settings}

`halfstep COMMAND --help` explains a command, and `halfstep help NAME` a key,
a section or a group, as in `halfstep help optim.lr`."""

_TRAIN = """\
usage: halfstep train [OPTIONS] [FILE.yaml...] [KEY=VALUE...]

Trains a model. With no settings it is a short demo, on generated images.
To resume a run, repeat its command with its run.dir.

A FILE.yaml holds settings: your own, or a run's config.yaml. A KEY=VALUE wins
over it. Quote a value with brackets or commas twice: "data.root='photos (2)'".

common settings:
  data=folder data.root=PATH  your own images; data=imagenet for ImageNet
  model=NAME                  the network
  model.weights=SOURCE        weights to start from, with recipe=finetune
  recipe=NAME                 the optimizer, schedule and augmentation
  train.epochs=N              the recipe's schedule is fitted to this
  train.batch_size=N          over all ranks; the recipe's rate follows it
  ops=reference               stock PyTorch in place of the fused ops
  run.dir=PATH                where the run goes (default: a new one in runs/)

options:
  --dry-run       print what the run would do, and write nothing
  -m, --multirun  one run for each combination of KEY=A,B...
  --cfg job       print the config, and run nothing
  --hydra-help    list Hydra's other options

examples:
  halfstep train experiment=resnet50_fp16 data.root=/data/imagenet
  halfstep train --multirun ops=fused,reference seed=0,1
  torchrun --nproc-per-node=8 -m halfstep train data=imagenet data.root=PATH

`halfstep help` lists the groups and sections of settings, and
`halfstep help NAME` explains one of them, or a key."""

_EVAL = """\
usage: halfstep eval [CHECKPOINT] [OPTIONS] [FILE.yaml...] [KEY=VALUE...]

Scores weights on a validation split, leaving out images they were trained on.
The model, the preprocessing and the data are the weights' own unless given.

CHECKPOINT stands for model.weights: a checkpoint, a run's folder, a weights
file, hf:OWNER/NAME or torchvision:IMAGENET1K_V2.

common settings:
  data.root=PATH         score this dataset's validation split
  data.val_split=NAME    another of its splits, such as test
  data.eval_size=PIXELS  the crop's side
  model.use_ema=BOOL     the moving average, or the plain weights
  eval.classes=present   choose only among the classes that have images
  run.dir=PATH           where the results go (default: a new one in runs/)

options:
  -m, --multirun  one evaluation for each combination of KEY=A,B...
  --cfg job       print the config, and run nothing
  --hydra-help    list Hydra's other options

examples:
  halfstep eval runs/NAME
  halfstep eval hf:timm/resnet50.a1_in1k data=imagenet data.root=/data/imagenet
  halfstep eval runs/NAME --multirun data.eval_size=224,256,288

`halfstep help KEY` explains a setting."""

# The commands that take settings, and not options. Each stands for that value of `mode`.
MODES = {"train": _TRAIN, "eval": _EVAL}


def run_script(command: str, arguments: list[str]) -> int:
    """Runs a command that is not one of MODES, and returns its exit code."""
    return importlib.import_module(f"halfstep.scripts.{command.replace('-', '_')}").main(arguments)


def overview() -> str:
    commands = "\n".join(f"  {command:<12}{summary}" for command, summary in COMMANDS.items())
    return _OVERVIEW.format(commands=commands, settings=outline())
