# Later entries win: data=demo overrides the recipe, and the command line overrides everything.
defaults:
  - schema
  - _self_
  - model: resnet50
  - ops: fused
  - precision: fp16
  - recipe: classic
  - data: demo
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

data:
  resize_on: auto

# A run makes its own folder, once for all ranks, so Hydra makes none unless it is given one.
hydra:
  output_subdir: null
  callbacks:
    sweep:
      _target_: halfstep.scripts.sweep.Sweep
  job:
    chdir: false
  run:
    dir: .
  sweep:
    dir: ${sweep_dir:${run.dir}}
    subdir: .
  help:
    app_name: halfstep
    template: |
      halfstep trains ResNet50 and ResNeXt101 in fp16 on fused ops.

        halfstep KEY=VALUE...               train (python train.py KEY=VALUE... in a checkout)
        halfstep FILE.yaml KEY=VALUE...     the same from your own file, or from a run's config.yaml
        halfstep --dry-run KEY=VALUE...     print what a run would do, and write nothing
        halfstep --multirun KEY=A,B...      one run for each combination, each in its own folder
        torchrun --nproc-per-node=8 -m halfstep KEY=VALUE...
        halfstep mode=eval KEY=VALUE...     score model.weights on a validation split
        halfstep predict CHECKPOINT IMAGE   classify images
        halfstep export CHECKPOINT          write safetensors or ONNX
        halfstep compare RUN_OR_FOLDER...   one table of runs: what differs, top-1 and speed
        halfstep parity KEY=VALUE...        test whether the fused and reference paths reach the same top-1
        halfstep check-data ROOT            decode a dataset, and report its classes and bad files
        halfstep pack SRC DST               write a dataset as WebDataset shards: as it is, shrunk or raw
        halfstep bench --help               benchmarks
        halfstep doctor                     check and time everything on this machine's GPU

      For example:

        halfstep                            the demo
        halfstep experiment=resnet50_fp16 data.root=/data/imagenet
        halfstep data=folder data.root=photos ops=reference

      == Groups (GROUP=OPTION) ==

      $APP_CONFIG_GROUPS
      == Keys (KEY=VALUE); docs/configuration.md explains each ==

      $CONFIG
