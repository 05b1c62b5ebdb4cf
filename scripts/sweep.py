"""A sweep: names its jobs after what they vary, outlives one that fails, and ends with their table."""

import atexit
import json
import os
import re
import shutil
import sys
import tempfile
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from halfstep.data.errors import DataError
from halfstep.engine.checkpoints.new_folder import launch_of, new_folder
from halfstep.engine.config import MAX_NAME_BYTES
from halfstep.engine.config.cli import job_config, plain_errors, say_how_to_resume
from halfstep.engine.config.overrides import key_of
from halfstep.engine.dispatch import run_job
from halfstep.engine.runtime.errors import Diverged, UserError, file_errors
from halfstep.engine.runtime.files import write_text
from halfstep.engine.runtime.text import printable, printable_lines
from halfstep.scripts.compare import print_table
from halfstep.scripts.parallel_jobs import ParallelJobs
from halfstep.scripts.runs import Run


@dataclass
class Outcome:
    """It is written before the job starts too, so the defaults are those of a job that never gets to answer."""

    job: int
    name: str
    folder: str | None  # of a training run, or of an evaluation that has finished
    failure: str | None = "its process was killed, perhaps for memory"
    can_resume: bool = True


class Sweep(Callback):
    """Hydra sends this object to each job, which may be another process or node. They answer in a shared folder."""

    current: ClassVar["Sweep | None"] = None  # in the process of a job
    _outcomes: Path | None = None
    _folder: Path | None = None  # for jobs without a run.dir
    _to_resume: str | None = None  # what the command needs besides
    _parallel: ParallelJobs | None = None

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        params = [f"{key}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()]
        overrides = OverridesParser.create().parse_overrides([*params, *config.hydra.overrides.task])
        self._varied = {each.key_or_group for each in overrides if each.is_sweep_override()}
        with plain_errors(), file_errors("create", config.hydra.sweep.dir):  # Hydra would only warn of an exception
            record = Path(config.hydra.sweep.dir, "multirun.yaml")  # which Hydra is about to write
            if record.exists() and b"app_name: halfstep" not in record.read_bytes():
                raise UserError(f"a sweep would replace {record}, which is not halfstep's. Choose another run.dir.")
            record.parent.mkdir(parents=True, exist_ok=True)
            self._outcomes = Path(tempfile.mkdtemp(prefix=".sweep-", dir=record.parent)).resolve()
            atexit.register(shutil.rmtree, self._outcomes, ignore_errors=True)
            if not (config.run.dir or "run.dir" in self._varied or config.run.dry) and _is_main():
                self._choose_folder(config.hydra)
            if config.hydra.launcher._target_.endswith(".JoblibLauncher"):
                self._replace_joblibs_pool(config.hydra.launcher)

    def _choose_folder(self, hydra: DictConfig) -> None:
        if any(key_of(override).startswith("hydra.sweep.") for override in hydra.overrides.hydra):
            self._folder, key = Path(hydra.sweep.dir), "hydra.sweep.dir"
        else:
            self._folder, key = new_folder("sweep", launch_of(str(hydra.overrides.task))), "run.dir"
            atexit.register(_remove_if_empty, self._folder)
        self._to_resume = f"{key}={self._folder}"

    def _replace_joblibs_pool(self, launcher: DictConfig) -> None:
        """Its workers outlive a signal, and all end when one is killed. So joblib only hands us the jobs in turn."""
        from joblib import effective_n_jobs  # an optional dependency

        if launcher.n_jobs == 0:
            raise UserError("hydra.launcher.n_jobs=0 would run nothing. Give the number of jobs to run at once.")
        self._parallel = ParallelJobs(effective_n_jobs(launcher.n_jobs))
        launcher.n_jobs = 1

    def on_job_start(self, config: DictConfig, **_: Any) -> None:
        Sweep.current = self if self._outcomes else None

    def run_job(self, settings: DictConfig) -> None:
        """A signal ends the sweep, and an error only the job."""
        hydra, folder = HydraConfig.get(), self._folder_of_job(settings.run.dir)
        varied = [override for override in hydra.overrides.task if key_of(override) in self._varied]
        name = re.sub(r"['\"]", "", printable(",".join(varied))).replace("/", "_")
        name = name.encode()[:MAX_NAME_BYTES].decode(errors="ignore")
        trains = settings.mode == "train" and not settings.run.dry
        outcome = Outcome(hydra.job.num, name, folder if trains else None)
        self._record(outcome)
        job = partial(self._train, settings, folder, outcome)
        if not self._parallel:
            if code := job():
                self._stop(code)
        elif not self._parallel.start(job):
            self._stop(128 + self._parallel.join())

    def _folder_of_job(self, run_dir: str | None) -> str | None:
        hydra = HydraConfig.get()
        if run_dir:
            folder = Path(os.path.expanduser(run_dir), str(hydra.job.num))
        elif self._folder:
            folder = self._folder / str(hydra.job.num if hydra.sweep.subdir == "." else hydra.sweep.subdir)
        else:
            return None
        if hydra.job.chdir:  # Hydra has entered the sweep's folder, below which earlier releases put the job
            folder = folder.absolute() if run_dir and folder.exists() else hydra.runtime.cwd / folder
        return str(folder)

    def _train(self, settings: DictConfig, folder: str | None, outcome: Outcome) -> int:
        """Returns the exit code for a signal that stopped the job, or 0."""
        code = 0
        try:
            config = job_config(settings, folder, outcome.name)
            ending = run_job(config, HydraConfig.get().overrides.task)
            if ending.signal:
                code = 128 + ending.signal
                outcome.failure = f"it was stopped by signal {ending.signal}, and saved"
            else:
                outcome.failure, outcome.can_resume = None, ending.result is None and not config.run.dry
            if folder and config.mode == "eval" and ending.result:
                outcome.folder = _folder_of_evaluation(folder)
        except (Exception, SystemExit) as error:
            if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not isinstance(error, Diverged):
                traceback.print_exc()
                raise SystemExit(1) from error  # the other ranks may still be in this job
            is_plain = isinstance(error, UserError | DataError)
            failure = str(error) if is_plain else traceback.format_exc()
            print(printable_lines(f"error: {failure}"), file=sys.stderr)
            outcome.failure, outcome.can_resume = failure.strip().splitlines()[0 if is_plain else -1], False
        self._record(outcome)
        return code

    def _record(self, outcome: Outcome) -> None:
        assert self._outcomes
        write_text(self._outcomes / f"{outcome.job}.json", json.dumps(asdict(outcome)))

    def _stop(self, code: int) -> NoReturn:
        say_how_to_resume(self._to_resume)
        sys.exit(code)

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        stopped_by = self._parallel.join() if self._parallel else 0
        if stopped_by:
            self._stop(128 + stopped_by)
        if not self._outcomes or not _is_main():
            return
        outcomes = [Outcome(**json.loads(file.read_text())) for file in self._outcomes.glob("*.json")]
        outcomes.sort(key=lambda outcome: outcome.job)
        failed = [outcome for outcome in outcomes if outcome.failure]
        for outcome in failed:
            print(printable(f"job {outcome.job} ({outcome.name}) failed: {outcome.failure}"), file=sys.stderr)
        try:
            print_table([folder for folder in map(_folder_for_table, outcomes) if folder])
        finally:
            if any(outcome.can_resume for outcome in outcomes):
                say_how_to_resume(self._to_resume)
            if failed:
                sys.exit(1)


def _folder_of_evaluation(run_dir: str) -> str:
    """It may be a subfolder, if the job's own holds a run."""
    from halfstep.engine.checkpoints.run_dir import free_for_evaluation  # it imports torch

    return str(free_for_evaluation(Path(run_dir).expanduser()))


def _folder_for_table(outcome: Outcome) -> Path | None:
    """A result in the folder of a job that failed may be that of the other run for which the job was refused."""
    if not outcome.folder or (outcome.failure and Run(Path(outcome.folder)).finished):
        return None
    return Path(outcome.folder)


def _is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
