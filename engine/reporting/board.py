"""How TensorBoard lays a run out: what comes first, the Custom Scalars page, and the HParams table."""

import re
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2

from halfstep.engine.config.keys import path_of, types_of_keys
from halfstep.engine.runtime.text import printable

# TensorBoard sorts groups and tags by name and opens the first, so these are copies under names that sort first.
GLANCE = {"val/top1": "at_a_glance/1_top1", "perf/ips": "at_a_glance/2_images_per_second"}
GLANCE_BY_TIME = "at_a_glance/3_top1_by_training_seconds"

LAYOUT = {
    "Accuracy": {
        "Top-1, %": ["Multiline", ["^(train|val|val_ema)/top1$"]],
        "Loss": ["Multiline", ["^(train|val|val_ema)/loss$"]],
        "Top-1 by class, %": ["Multiline", ["^val_class/"]],
    },
    "Speed": {
        "Images a second": ["Multiline", ["^perf/ips$"]],
        "Top-1 by seconds of training": ["Multiline", [f"^{GLANCE_BY_TIME}$"]],
        "Seconds a step, and waiting for images": ["Multiline", ["^perf/(batch|reader)_cost$"]],
        "Peak memory, GiB": ["Multiline", ["^perf/peak_memory$"]],
    },
    "Health": {
        "Gradient norm": ["Multiline", ["^optim/grad_norm$"]],
        "Learning rate": ["Multiline", ["^optim/lr$"]],
        "Loss scale": ["Multiline", ["^optim/loss_scale$"]],
        "Skipped steps": ["Multiline", ["^optim/skipped_steps$"]],
    },
}

_METRICS = {
    "val/top1": "Final top-1",
    "val/best_top1": "Best top-1",
    "perf/mean_ips": "Images/s",
    "perf/train_seconds": "Seconds",
    "val/top5": "Final top-5",
}
_USUALLY_VARIED = ("ops", "model.name", "recipe.name", "optim.lr", "train.batch_size")
_FIRST_COLUMNS = 5  # what the table shows until more are ticked
_TYPES = {bool: api_pb2.DATA_TYPE_BOOL, int: api_pb2.DATA_TYPE_FLOAT64, float: api_pb2.DATA_TYPE_FLOAT64}


def hparams(settings: dict[str, Any]) -> list[Summary]:
    """The table's columns, and this run's row. TensorBoard takes the columns from any one run, so each names all."""
    columns = {"ops": path_of(settings)} | {
        key: value
        for key, value in settings.items()
        if not key.startswith(("recipe.", "data.synthetic.", "run.")) or key == "recipe.name"
    }
    named = re.findall(r"([\w.]+)=", settings.get("run.name") or "")  # what a sweep varies
    varied = [key for name in named for key in (name, f"{name}.name") if key in columns]
    first = list(dict.fromkeys([*varied, *_USUALLY_VARIED]))[: max(_FIRST_COLUMNS, len(varied))]

    experiment, row, types = api_pb2.Experiment(), plugin_data_pb2.SessionStartInfo(), types_of_keys()
    for key, value in columns.items():
        kind = _TYPES.get(types.get(key, str), api_pb2.DATA_TYPE_STRING)
        column = experiment.hparam_infos.add(name=key, type=kind, differs=key in first)  # those are sorted first
        if kind == api_pb2.DATA_TYPE_BOOL:
            column.domain_discrete.extend([False, True])
        if value is None:
            continue
        if kind == api_pb2.DATA_TYPE_STRING:
            row.hparams[key].string_value = printable(str(value))
        else:
            setattr(row.hparams[key], "bool_value" if kind == api_pb2.DATA_TYPE_BOOL else "number_value", value)
    for tag, title in _METRICS.items():
        experiment.metric_infos.add(name=api_pb2.MetricName(tag=tag), display_name=title)
    parts = {
        metadata.EXPERIMENT_TAG: plugin_data_pb2.HParamsPluginData(experiment=experiment),
        metadata.SESSION_START_INFO_TAG: plugin_data_pb2.HParamsPluginData(session_start_info=row),
    }
    return [
        Summary(value=[Summary.Value(tag=tag, metadata=metadata.create_summary_metadata(data))])
        for tag, data in parts.items()
    ]
