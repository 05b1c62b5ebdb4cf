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
    app_name: halfstep  # by which a sweep knows its own multirun.yaml
