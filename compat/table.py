"""What has moved or been renamed since a release."""

# An old module, and the modules of halfstep that hold its names now. The first to have a name gives it.
MOVED = {
    **{f"engine.{name}": f"engine.runtime.{name}" for name in ("capture", "errors", "files", "interrupts", "meter")},
    **{f"engine.{name}": f"engine.runtime.{name}" for name in ("pace", "precision", "rendezvous", "text", "transfer")},
    **{f"engine.{name}": f"engine.config.{name}" for name in ("cli", "recipe", "settings")},
    **{f"engine.{name}": f"engine.train_step.{name}" for name in ("flat_gradients", "graph", "moving_average")},
    **{f"engine.{name}": f"engine.train_step.{name}" for name in ("running_statistics", "step", "stepper", "updater")},
    **{f"engine.{name}": f"engine.checkpoints.{name}" for name in ("checkpoint", "resume", "run_state", "saver")},
    **{f"engine.{name}": f"engine.reporting.{name}" for name in ("console", "profiler")},
    "engine.audit.registry": "compat.adapters engine.audit.optimizer",
    "engine.auditor": "compat.adapters",
    "engine.damage": "engine.loading.damage",
    "engine.datasets": "compat.adapters engine.loading.datasets",
    "engine.diagnosis": "engine.training.diagnosis engine.job",
    "engine.evaluation.folder": "compat.adapters",
    "engine.evaluation.report": "compat.adapters",
    "engine.feed": "compat.adapters engine.loading.loaders",
    "engine.loop": "compat.adapters engine.training.monitor",
    "engine.mixing": "compat.adapters engine.train_step.mixing",
    "engine.opset": "compat.adapters",
    "engine.pretrained": "compat.adapters",
    "engine.records": "compat.adapters",
    "engine.reporter": "compat.adapters engine.reporting.reporter",
    "engine.run": "engine.training.run",
    "engine.run_dir": "compat.adapters engine.job",
    "engine.schedule": "compat.adapters engine.config.schedule",
    "engine.summary": "compat.adapters engine.training.result engine.reporting.summary",
    "engine.tuning": "engine.job",
    "engine.world": "engine.runtime.distributed",
    "scripts.bench.options": "scripts.options",
    "scripts.bench.processes": "scripts.processes",
    "scripts.doctor.checks": "scripts.doctor.checks compat.adapters",
    "scripts.parity.arms": "scripts.parity.arms engine.config.settings",
}

# Classes, functions, arguments and attributes of the engine and the scripts.
RENAMED = {
    "DataSet": "Dataset",
    "Learner": "TrainStep",
    "World": "DistributedContext",
    "whole_number": "at_least",
    "data_set": "dataset",
    "feed": "loaders",
    "learner": "train_step",
    "loop": "trainer",
    "lowest": "least",
}
