"""The command from end to end: gets the runs, scores them, and writes the reports."""

import dataclasses
import hashlib
import os
import shlex
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from halfstep.engine.config.cli import load_config
from halfstep.engine.config.keys import settings_of
from halfstep.engine.config.overrides import as_override, key_of
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.files import to_json, write_text
from halfstep.scripts.parity import report
from halfstep.scripts.parity.arms import Arm, configs_of, differing, keys_of
from halfstep.scripts.parity.eligibility import require_eligible
from halfstep.scripts.parity.findings import Question, conclude
from halfstep.scripts.parity.matching import Pair, pair_by_settings
from halfstep.scripts.parity.plot import gather_curves, save_plot
from halfstep.scripts.parity.scoring import PLACEMENT, Evaluator
from halfstep.scripts.parity.statistics import Verdict
from halfstep.scripts.parity.study import LOCK_FILE, PLAN_FILE, Study, locked
from halfstep.scripts.runs import find_runs


def run_parity(options: Namespace, command: str) -> Verdict:
    arms = [Arm("baseline", options.baseline), Arm("candidate", options.candidate)]
    question = Question(arms, options.margin, command)
    in_variants = keys_of(override for arm in arms for override in arm.overrides)
    if misplaced := in_variants & {"seed", "run.dir"}:
        raise UserError(f"both arms need the same {min(misplaced)}. Set it outside --baseline and --candidate.")
    if "audit.at_start" in in_variants | keys_of(options.overrides):
        raise UserError("a study sets audit.at_start itself. It audits every run unless you add --skip-audit.")
    return _judge_runs(question, options) if options.runs else _train_and_judge(question, options)


def _train_and_judge(question: Question, options: Namespace) -> Verdict:
    configs = configs_of(question.arms, options.overrides)
    config = configs[question.arms[0]]
    baseline, candidate = map(settings_of, configs.values())
    identity = (baseline, candidate, config.data.root, config.seed, options.ranks)
    folder = _choose_folder(options, config.run.dir, config.model.name, identity)
    seeds = range(config.seed, config.seed + options.seeds)
    study = Study(
        folder,
        configs,
        options.overrides,
        seeds,
        question.margin,
        options.ranks,
        audit=not options.skip_audit,
        keep_checkpoints=options.keep_checkpoints,
    )
    if not (options.dir or config.run.dir or folder.exists()):
        study = _begun_earlier(study, config.model.name)
        folder = study.folder
    if os.path.exists(folder / "parity.json") and not (folder / PLAN_FILE).exists():
        raise UserError(f"{folder} holds a report on other runs, which this would replace. Choose another --dir.")
    dataset = study.open_data()

    print(f"Comparing, in {folder}")
    for key in differing(baseline, candidate):
        print(f"  {key}: {baseline[key]} against {candidate[key]}")
    with locked(folder) as lock:
        plan, pairs = study.complete(dataset, lock)
        notes = ["halfstep's code has changed since this study began. Runs that had finished were not repeated."]
        question = dataclasses.replace(question, look=plan.looks, notes=notes if plan.source_has_changed else [])
        return _score_and_report(question, pairs, folder, options.overrides)


def _judge_runs(question: Question, options: Namespace) -> Verdict:
    if "seed" in keys_of(options.overrides):
        raise UserError("--runs judges every seed that it finds, so seed= does not go with it.")
    about_runs = [override for override in options.overrides if key_of(override) != "device"]
    runs = find_runs(options.runs, "Give --runs the folders that hold config.yaml, or a parent.")
    for run in runs:
        require_eligible(run)
    pairs = pair_by_settings(runs, question.arms, about_runs)
    run_dir = load_config([override for override in options.overrides if key_of(override) == "run.dir"]).run.dir
    identity = sorted(path.resolve() for path in options.runs)
    folder = _choose_folder(options, run_dir, pairs[0].baseline.settings["model.name"], identity)
    if os.path.exists(folder / PLAN_FILE):
        raise UserError(f"{folder} holds a study, whose report this would replace. Choose another --dir.")
    with locked(folder):
        gather_curves(folder, question.arms, pairs)
        return _score_and_report(question, pairs, folder, options.overrides)


def _begun_earlier(study: Study, model: str) -> Study:
    """The digest in a default folder's name changes with any new setting, so a study is also known by what it holds."""
    folders = sorted(Path("runs").glob(f"parity_{model}_{'[0-9a-f]' * 8}"))
    candidates = (dataclasses.replace(study, folder=folder) for folder in folders)
    return next((each for each in candidates if each.has_begun()), study)


def _choose_folder(options: Namespace, run_dir: str | None, model: str, identity: object) -> Path:
    """By default it is named after the study, so that the same command finds it again."""
    if run_dir and options.dir:
        raise UserError("--dir and run.dir= both name the study's folder. Keep one.")
    digest = hashlib.sha256(ascii((options.baseline, options.candidate, options.margin, identity)).encode()).hexdigest()
    folder = Path(os.path.expanduser(options.dir or run_dir or f"runs/parity_{model}_{digest[:8]}"))
    if not os.path.exists(folder / LOCK_FILE):
        for name in (PLAN_FILE, "scores.json", "parity.json", "parity.png", "report.md"):
            if os.path.exists(folder / name):
                raise UserError(f"{folder} is not a study's folder, and has a {name} already. Choose another --dir.")
    return folder


def _score_and_report(question: Question, pairs: Sequence[Pair], folder: Path, overrides: Sequence[str]) -> Verdict:
    # The runs may each name another copy of the data, and all must be scored on one.
    placement = [as_override("data.root", pairs[0].baseline.config["data"]["root"])]
    placement += [override for override in overrides if key_of(override) in PLACEMENT]
    evaluator = Evaluator(placement, folder / "scores.json", [pairs[0].baseline, pairs[0].candidate])
    findings = conclude(question, pairs, evaluator.score)
    write_text(folder / "parity.json", to_json(dataclasses.asdict(findings), indent=2))
    save_plot(findings, folder / "parity.png")
    write_text(folder / "report.md", report.markdown(findings, plot="parity.png"))
    print(f"\n{report.summary(findings)}\n")
    print(f"The report is {folder / 'report.md'}. For the curves: tensorboard {shlex.quote(f'--logdir={folder}')}")
    return findings.verdict
