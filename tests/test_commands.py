"""The commands and their help, run in this process."""

import re
import sys
import threading

import pytest
import yaml

from halfstep import engine
from halfstep.__main__ import __version__, main
from halfstep.engine.config.cli import GROUPS
from halfstep.engine.config.fields import options_of
from halfstep.engine.config.keys import SETTINGS, flatten
from halfstep.scripts.commands import COMMANDS
from tests.support.runs import finish, result_of, start


@pytest.fixture
def halfstep(monkeypatch, capsys, tmp_path):
    """Runs a command in an empty folder, and returns what it printed, or else its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")  # so that these two are put back
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["halfstep", *map(str, arguments)])
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                return stop.code
        return capsys.readouterr().out

    return run


def on_one_line(page):
    return " ".join(page.split())


@pytest.mark.parametrize("command", ["--version", "train --version", "eval seed=1 --version"])
def test_the_version_is_halfsteps(halfstep, command):
    assert halfstep(*command.split()) == f"halfstep {__version__}\n"


def test_the_help_names_every_command_and_group_and_writes_nothing(halfstep, tmp_path):
    page = halfstep("--help")
    assert halfstep("help") == halfstep("seed=1", "-h") == page
    assert all(f"\n  {name} " in page for name in (*COMMANDS, *GROUPS))
    assert "ops apex, fused, reference" in on_one_line(page)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["", "train", "eval"])
def test_a_help_page_fits_two_screens_and_names_real_keys(halfstep, command):
    page = halfstep(*command.split(), "--help")
    assert len(page.splitlines()) <= 48
    assert max(map(len, page.splitlines())) <= 80
    assert {*re.findall(r"(?<![\w.-])([a-z][\w.]*)=", page)} <= {*SETTINGS, *GROUPS}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_its_own_help(halfstep, command):
    page = halfstep(command, "--help")
    assert page.startswith(f"usage: halfstep {command} ")
    assert halfstep("help", command).startswith(page)


@pytest.mark.parametrize(
    ("topic", "facts"),
    [
        ("data.holdout", ["Validate on this share of each", "default unset", "range more than 0", "may not change"]),
        ("train.epochs", ["default 90, which follows recipe.epochs", "set by data=demo", "if train.epochs is raised"]),
        ("log.every_steps", ["default 50 type integer range 1 or more", "on a resume may change"]),
        ("train", ["train.batch_size=256 Global"]),
        ("recipe", ["default: classic", "recipe=a3 A3 of", "recipe.lr=0.1"]),
        ("recipe=a2", ["name: lamb"]),
        ("recipe=a9", ["error: there is no recipe=a9. Choose from a1, "]),
        ("lr", ["error: there is no command or setting 'lr'. Did you mean optim.lr?"]),
        ("optm", ["Did you mean optim?"]),
    ],
)
def test_help_on_a_setting(halfstep, topic, facts):
    page = on_one_line(halfstep("help", topic))
    assert [fact for fact in facts if fact not in page] == []


def test_help_on_all_lists_every_key_in_plain_text(halfstep):
    listing = halfstep("help", "all").rpartition("\n\n")[0]
    assert re.findall(r"^  ([\w.]+)=", listing, re.MULTILINE) == list(SETTINGS)
    assert not re.search(r"`|\]\(", listing)


def test_help_on_a_group_describes_each_option(halfstep):
    page = halfstep("help", "data")
    assert all(re.search(rf"^  data={option} +\w", page, re.MULTILINE) for option in options_of("data"))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train --cfg job seed=3", {"mode": "train", "seed": 3}),
        ("mode=eval --cfg job", {"mode": "eval"}),
        ("eval ~/best.pt --cfg=job my.yaml", {"mode": "eval", "model.weights": "~/best.pt", "seed": 5}),
        ("eval --cfg job seed=2 runs/a", {"mode": "eval", "model.weights": "runs/a", "seed": 2}),
        ("train seed=2 --cfg job data.workers=1", {"seed": 2, "data.workers": 1}),
        ("--cfg=job my.yaml --dry-run", {"run.dry": True, "seed": 5}),
    ],
)
def test_a_command_stands_for_its_settings(halfstep, tmp_path, command, expected):
    (tmp_path / "my.yaml").write_text("seed: 5\nmode: train\n")
    assert expected.items() <= flatten(yaml.safe_load(halfstep(*command.split()))).items()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("trian seed=1", "'trian' is not a command, a KEY=VALUE or a .yaml file. Did you mean train?"),
        ("version", "Did you mean --version?"),
        ("zzz", "`halfstep --help` lists the commands."),
        ("eval mode=train", "`halfstep eval` sets mode, so mode=train does not go with it."),
        ("eval a.pt .", "'.' is not a KEY=VALUE or a .yaml file. For several, use --multirun"),
        ("train .", "To resume, give run.dir="),
        ("eval a.pt model.weights=b.pt", "`halfstep eval a.pt` sets model.weights"),
    ],
)
def test_a_mistaken_command_gets_a_plain_error(halfstep, command, expected):
    assert expected in halfstep(*command.split())


@pytest.mark.parametrize(
    ("command", "url"),
    [
        ("train data=folder data.root={}", "s3://bucket/photos"),
        ("check-data {}", "https://example.invalid/photos.tar"),
        ("pack {} packed", "gs://bucket/photos"),
        ("pack . {}", "s3://bucket/packed"),
    ],
)
def test_a_url_gets_advice_on_mounts_and_packing(halfstep, tmp_path, command, url):
    error = halfstep(*command.format(url).split())
    assert error.startswith(f"error: {url} is a URL")
    assert "mount" in error
    assert "halfstep pack" in error
    assert not any(tmp_path.iterdir())


def test_a_run_with_any_printable_name_trains_resumes_and_is_evaluated(halfstep, tiny, small_resnet, tmp_path):
    name = "\N{NO-BREAK SPACE}a \N{WOMAN}\N{ZERO WIDTH JOINER}\N{MICROSCOPE}\U0001fae9"  # the last is of Unicode 16
    run = tmp_path / "run"
    halfstep("train", *tiny, f"run.name={name}", "train.max_steps=1")
    assert yaml.safe_load((run / "config.yaml").read_bytes())["run"]["name"] == name
    assert "resuming from step 1" in halfstep("train", *tiny, f"run.name={name}", "train.max_steps=2")
    assert {path.parent.name for path in run.rglob("events.out.*")} == {name}
    assert "done: top-1" in halfstep("eval", run, "device=cpu", "run.dir=scores")
    assert result_of(tmp_path / "scores")["top1"] == result_of(run)["best_top1"]


@pytest.mark.parametrize("character", ["\x1b", "\x85", "\N{LINE SEPARATOR}", "\N{RIGHT-TO-LEFT OVERRIDE}"])
def test_a_name_with_a_control_code_is_refused(character):
    with pytest.raises(engine.UserError, match="control codes"):
        engine.train([f"run.name=a{character}b"])


def test_engine_train_takes_the_dry_run_flag(tiny, small_resnet, tmp_path, capsys):
    assert engine.train([*tiny[:3], "--dry-run", *tiny[3:]]) is None
    assert capsys.readouterr().out.endswith("Nothing was trained or written.\n")
    assert not any(tmp_path.iterdir())
    with pytest.raises(engine.UserError, match="--dry-run describes a training run"):
        engine.train("--dry-run mode=eval")


WITHOUT_TORCH = """
import contextlib, sys
from halfstep.__main__ import main

for command in sys.argv[1:]:
    sys.argv[1:] = command.split()
    with contextlib.suppress(SystemExit):
        main()
    assert "torch" not in sys.modules, command
"""


def test_help_and_mistakes_are_answered_without_torch(tmp_path):
    commands = ["--help", "--version", "trian", "train.epoch=3", "help optim.lr", "pack s3://bucket packed"]
    commands += [f"{command} --help" for command in COMMANDS]
    assert "usage: halfstep eval" in finish(start("-c", WITHOUT_TORCH, *commands, cwd=tmp_path)).stdout
