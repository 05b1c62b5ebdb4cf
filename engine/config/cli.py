"""The Hydra integration: builds typed configs, and turns errors into plain messages."""

import difflib
import errno
import os
import re
import select
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from operator import attrgetter

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from halfstep.data.errors import DataError
from halfstep.engine.config import Config
from halfstep.engine.config.checks import settle
from halfstep.engine.config.fields import options_of
from halfstep.engine.config.keys import SETTINGS, schema, typed, updated
from halfstep.engine.config.recipe import follow_recipe
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.text import Unfailing, discard, print_any_name, printable_lines

GROUPS = ("model", "ops", "precision", "data", "recipe", "experiment")
_NAMES = (*SETTINGS, *GROUPS)


def register_with_hydra() -> None:
    ConfigStore.instance().store(name="schema", node=schema())
    OmegaConf.register_new_resolver("sweep_dir", lambda run_dir: os.path.expanduser(run_dir or "runs"), replace=True)
    OmegaConf.register_new_resolver("if_resnext", lambda name, yes, no: yes if "resnext" in name else no, replace=True)
    OmegaConf.register_new_resolver("rescaled", lambda value, now, then: value * now / then, replace=True)


def load_config(overrides: Sequence[str] = (), *, check: bool = True) -> Config:
    """The config that `train.py` would run with these overrides."""
    register_with_hydra()
    hydra = GlobalHydra.instance()
    running, hydra.hydra = hydra.hydra, None  # Hydra refuses to start inside a sweep, which ends by comparing configs
    try:
        with initialize_config_module("halfstep.configs", version_base="1.3"):
            config = typed(OmegaConf.to_container(compose("config", list(overrides))))
    finally:
        GlobalHydra.instance().hydra = running
    return settle(config) if check else follow_recipe(config)


def job_config(settings: DictConfig, folder: str | None, name: str | None = None) -> Config:
    """The config of the job that Hydra is running, in `folder`. A sweep gives its jobs a `name`."""
    config, hydra = settle(typed(OmegaConf.to_container(settings))), HydraConfig.get()
    values = {"run.dir": folder, "run.name": config.run.name or name or None}
    if hydra.job.chdir:  # inputs are named from where the command was typed
        for key in ("data.root", "model.weights", "model.classes"):
            values[key] = _from(hydra.runtime.cwd, attrgetter(key)(config))
        sys.path.append(hydra.runtime.cwd)  # for the callbacks
    return updated(config, values)


def _from(folder: str, name: str | None) -> str | None:
    """`name` may be no path at all, as with `hf:OWNER/NAME`."""
    return os.path.join(folder, name) if name and os.path.exists(os.path.join(folder, name)) else name


def say_how_to_resume(override: str | None) -> None:
    if os.environ.get("RANK", "0") == "0":
        advice = f"To resume, repeat the command with {override}" if override else "To resume, repeat the command."
        Unfailing(sys.stdout).write(printable_lines(f"{advice}\n"))


@contextmanager
def plain_errors() -> Iterator[None]:
    """Exits with a message and no traceback when the error is one that the user can fix."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra raises, and does not print and exit
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115  (it is None after >&-)
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    threading.excepthook = _print_unless_raised_again
    print_any_name()
    try:
        try:
            with redirect_stderr(Unfailing(sys.stderr)):
                yield
        finally:
            sys.stdout.flush()  # flush here, where a closed pipe can still be told apart from a real error
    except BrokenPipeError:
        if not _reader_has_left():
            raise
        discard(sys.stdout)
        sys.exit(128 + signal.SIGPIPE)
    except (UserError, DataError) as error:
        sys.exit(printable_lines(f"error: {error}"))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        if isinstance(error, UnicodeDecodeError) and not _is_from_a_config_file(error):
            raise
        sys.exit(printable_lines(f"error: {explain(error)}"))
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            sys.exit("error: too many files are open. Raise ulimit -n.")
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and not error.filename:
            discard(sys.stdout)
            sys.exit(f"error: cannot write the output: {error.strerror}.")
        if not error.filename:
            raise
        sys.exit(printable_lines(f"error: cannot use {error.filename}: {error.strerror}."))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


def _print_unless_raised_again(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard's thread hands a failed write to the next one, which explains it."""
    if not (isinstance(failure.exc_value, OSError) and type(failure.thread).__module__.startswith("tensorboard")):
        threading.__excepthook__(failure)


def _is_from_a_config_file(error: BaseException) -> bool:
    """A decoding error does not name its file, so it is known by the part of Hydra that it passed through."""
    return any(frame.filename.endswith("file_config_source.py") for frame in traceback.extract_tb(error.__traceback__))


def _reader_has_left() -> bool:
    """Whether the process reading stdout has closed the pipe, as `head` does."""
    watch = select.poll()
    watch.register(sys.stdout, select.POLLERR)
    return bool(watch.poll(0))


def explain(error: BaseException, file: str = "a config file") -> str:
    if isinstance(error, yaml.YAMLError | UnicodeDecodeError):
        if isinstance(error, yaml.MarkedYAMLError):
            fault = " ".join(str(error).split())
            if "'\\t'" in fault:
                fault += ". Indent with spaces, not tabs"
        else:
            fault = "it is not UTF-8 text. Save it as UTF-8"
        return f"cannot read {file} as YAML: {fault}."
    if isinstance(error, OverrideParseException):
        return (
            f"cannot read '{error.override}'. Write KEY=VALUE, and quote a value with special characters twice: "
            "\"data.root='photos (2)'\"."
        )
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.partition("/")
        if group in GROUPS:
            return no_such_option(group, option)
    message = str(error).strip().splitlines()[0]
    overridden = re.search(r"(?:override|overriding) (?!a value)'?\+*([\w.@/]+)", message)
    cause = error.__cause__ or error
    key = overridden[1] if overridden else getattr(cause, "full_key", None)
    if key and key not in _NAMES and (overridden or isinstance(cause, ConfigAttributeError | ConfigKeyError)):
        return _unknown_key(key)
    if key and isinstance(cause, OmegaConfBaseException):
        return f"bad value for {key}. {str(cause).splitlines()[0]}."
    return " ".join(str(error).split())


def no_such_option(group: str, option: str) -> str:
    others = f" For one of timm's, use model=timm model.arch={option}." if group == "model" else ""
    return f"there is no {group}={option}. Choose from {', '.join(options_of(group))}.{others}"


def guesses_for(key: str) -> list[str]:
    """The keys and groups that an unknown `key` may have been meant for."""
    same_name = [known for known in _NAMES if key.split(".")[-1] == known.split(".")[-1] and "recipe." not in known]
    inside = [known for known in _NAMES if known.startswith(f"{key}.")]
    return inside or same_name or difflib.get_close_matches(key, _NAMES, n=2)


def _unknown_key(key: str) -> str:
    guesses = guesses_for(key)
    hint = f"Did you mean {' or '.join(guesses)}?" if guesses else "`halfstep help all` lists them."
    return f"there is no setting '{key}'. {hint}"
