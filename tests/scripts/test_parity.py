"""Runs one real study with a loss whose gradient has the wrong sign, and tests the analysis of its runs."""

import copy
import functools
import json
import os
import shutil
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image

from halfstep.engine.config.cli import load_config
from halfstep.engine.config.keys import settings_of
from halfstep.engine.config.overrides import as_override
from halfstep.engine.loading.loaders import DataLoaders
from halfstep.engine.runtime.errors import UserError
from halfstep.scripts.parity import main, report
from halfstep.scripts.parity.arms import Arm
from halfstep.scripts.parity.eligibility import require_eligible
from halfstep.scripts.parity.findings import Question, conclude
from halfstep.scripts.parity.matching import Pair, pair_by_settings
from halfstep.scripts.parity.scoring import Evaluator, Score
from halfstep.scripts.parity.study import LOCK_FILE, PLAN_FILE, Plan
from halfstep.scripts.runs import Run, find_runs
from tests.scripts.studies import BASELINE, CANDIDATE, train_in_this_process
from tests.support.evaluations import files_in
from tests.support.runs import ROOT, checkpoint_of, events_of, result_of, small_resnet_site, start, train

ARMS = [Arm("baseline", "ops=reference"), Arm("candidate", "ops=fused")]
SEEDS = [7, 8]

BROKEN_LOSS = """
from halfstep import ops
from halfstep.engine.train_step.registry import OPS

def uphill(*args, sound=ops.cross_entropy_with_hits, **kwargs):
    loss, hits = sound(*args, **kwargs)
    return 2 * loss.detach() - loss, hits

OPS["loss"].with_hits = uphill
"""

pytestmark = pytest.mark.usefixtures("small_resnet")


@pytest.fixture(scope="module", autouse=True)
def _load_each_config_once():
    """Most of these tests ask for the same few, and spend their time on nothing else."""
    load = functools.cache(load_config)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("halfstep.scripts.parity.arms.load_config", lambda each: copy.deepcopy(load(tuple(each))))
        yield


@pytest.fixture(scope="module")
def runs(study):
    """Three seeds of the baseline and then three of the candidate. The third is a copy, to save its training."""
    runs = []
    for arm in (BASELINE, CANDIDATE):
        first, second = find_runs([study.folder / arm], "")
        third = changed(first)
        third.config = first.config | {"seed": 9}
        runs += [first, second, third]
    for run in runs:
        assert run.metadata  # read once, for all the copies that the tests make
    return runs


@pytest.fixture
def elsewhere(study, tmp_path):
    """The study's runs as a cluster would leave them: under job numbers, with another data.root and other logging."""
    for job, run in enumerate(sorted(study.folder.glob("*/seed_*"))):
        moved = shutil.copytree(run, tmp_path / "jobs" / str(job), ignore=shutil.ignore_patterns("checkpoints", "ev*"))
        (moved / "checkpoints").symlink_to(run / "checkpoints")
        config = OmegaConf.load(moved / "config.yaml")
        config.data.root, config.data.workers, config.log.every_steps = f"/scratch/{job}", job, job + 1
        OmegaConf.save(config, moved / "config.yaml")
    return tmp_path / "jobs"


def changed(run, settings=None, without=None, **result):
    """A copy that reads as if its files held these values."""
    other = copy.copy(run)
    other.settings = {key: value for key, value in run.settings.items() if key != without} | (settings or {})
    other.result = run.result | result
    return other


def findings_if(runs, baseline, candidate, *, images=50_000, diverged=False, arms=ARMS, **question):
    """The findings if the runs had these top-1 scores."""
    runs = [changed(run, val_images=images) for run in runs]
    top1 = dict(zip(runs, [*baseline, *candidate], strict=True))
    pairs = list(map(Pair, runs[: len(baseline)], runs[len(baseline) :]))
    return conclude(Question(arms, 0.3, "", **question), pairs, lambda run: Score(top1[run], 99, diverged, 10))


def judge(folder):
    return main([f"--dir={folder / 'verdict'}", "--runs", str(folder)])


def test_a_badly_broken_fused_op_ends_in_different(study):
    findings = study.findings
    assert (study.code, findings["verdict"], findings["seeds"]) == (3, "different", SEEDS)
    assert findings["top1_gap"]["high"] < -5
    assert list(findings["top1_gap_by_epoch"]) == [f"{epoch}.0" for epoch in range(1, 9)]
    assert findings["candidate"]["backends"]["loss"] == "portable"
    own = [result_of(study.folder / BASELINE / f"seed_{seed}") for seed in SEEDS]
    assert [(run["top1"], run["ips"]) for run in findings["baseline"]["runs"]] == [(r["top1"], r["ips"]) for r in own]


def test_the_report_has_the_verdict_a_plot_and_the_skipped_audit(study):
    page = (study.folder / "report.md").read_text()
    assert page.startswith("# Parity: different")
    assert "Audit: skipped in 2 of the 2 runs" in page
    assert "](parity.png)" in page
    assert Image.open(study.folder / "parity.png").format == "PNG"


def test_the_arms_alternate_in_going_first_and_fused_ops_start(study):
    results = sorted(study.folder.glob("*/seed_*/result.json"), key=os.path.getmtime)
    assert [path.parts[-3] for path in results] == [CANDIDATE, BASELINE, BASELINE, CANDIDATE]


def test_a_pair_trains_on_the_same_batches_and_other_seeds_on_others(study):
    def first_batch(arm, seed):
        return events_of(study.folder / arm / f"seed_{seed}").Images("train/images")[0].encoded_image_string

    assert first_batch(BASELINE, 7) == first_batch(CANDIDATE, 7) != first_batch(CANDIDATE, 8)


@pytest.mark.sweep
def test_a_killed_study_keeps_its_finished_run_and_resumes_the_other(tiny, folder, tmp_path, monkeypatch):
    arguments = ["--seeds=1", "--skip-audit", *tiny, "train.epochs=1"]
    first_result, second_run = folder / CANDIDATE / "seed_0" / "result.json", folder / BASELINE / "seed_0"
    site = {"PYTHONPATH": small_resnet_site(tmp_path / "site")}
    with start(ROOT / "__main__.py", "parity", *arguments, env=site) as process:
        while not (second_run / "stderr.log").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        process.kill()
    written = first_result.stat().st_mtime_ns
    # Create the files of a run that was killed later on, without waiting for it to get that far.
    train(*arguments[2:], "ops=reference", f"run.dir='{second_run}'", "run.time_limit_minutes=1e-9")
    train_in_this_process(monkeypatch)
    assert main(arguments) == 4
    assert first_result.stat().st_mtime_ns == written
    assert len(list(second_run.glob("*tfevents*"))) == 2  # one from before, one from after


def test_a_study_keeps_only_the_last_weights_of_the_runs_that_it_trains(study, tiny, folder, tmp_path, monkeypatch):
    assert [path.name for path in study.folder.rglob("*.pt")] == ["last.pt"] * 4
    assert "optimizer" not in checkpoint_of(study.folder / BASELINE / "seed_7")

    train_in_this_process(monkeypatch)
    monkeypatch.setattr("halfstep.scripts.parity.command.save_plot", lambda *_: None)  # for speed
    arguments = ["--skip-audit", *tiny, "precision=fp32", "train.max_steps=1"]
    assert main([*arguments, "--seeds=1", "--keep-checkpoints"]) == 4
    whole = folder / BASELINE / "seed_0"
    before = files_in(whole)
    assert "optimizer" in checkpoint_of(whole, "best")
    assert main([*arguments, "--seeds=2"]) == 4
    assert "optimizer" in checkpoint_of(folder / BASELINE / "seed_1", "best")
    plan = json.loads((folder / "study.json").read_text())
    del plan["keep_checkpoints"]  # as in a study that an earlier release began
    (folder / "study.json").write_text(json.dumps(plan))
    assert main([*arguments, "--seeds=3"]) == 4
    assert main([f"--dir={tmp_path / 'verdict'}", "--runs", str(folder)]) == 4
    assert files_in(whole) == before
    assert os.listdir(folder / BASELINE / "seed_2" / "checkpoints") == ["last.pt"]


@pytest.mark.sweep
def test_both_arms_are_scored_without_a_teachers_images_and_another_teacher_is_refused(
    tiny, root, folder, tmp_path, monkeypatch
):
    teacher = tmp_path / "teacher"
    train(*tiny, f"run.dir='{teacher}'", "train.max_steps=1")
    shutil.move(root / "train/red/red0.jpg", root / "val/red/moved.jpg")
    train_in_this_process(monkeypatch)
    scored, validate = [], DataLoaders.validate
    monkeypatch.setattr(DataLoaders, "validate", lambda *args: scored.append(len(args[0].data.val)) or validate(*args))
    arguments = ["--skip-audit", "--seeds=1", *tiny, f"data.root='{root}'", "precision=fp32", "train.max_steps=1"]
    arguments += ["--baseline=distill.teacher=null", f"--candidate=distill.teacher={teacher}/checkpoints/last.pt"]
    assert main(arguments) == main(arguments) == 4
    assert scored[-2:] == [13, 13]
    train(*tiny, f"run.dir='{teacher}'", "train.max_steps=2")
    with pytest.raises(UserError, match=r"(?s)holds a run with the teacher that .* another --dir"):
        main(arguments)
    (teacher / "checkpoints/last.pt").write_bytes(b"no weights")
    with pytest.raises(UserError, match="is cut short"):
        main(arguments)
    shutil.rmtree(teacher)
    assert main(arguments) == 4


@pytest.mark.sweep
def test_a_study_is_scored_once_its_damaged_validation_images_are_repaired(tiny, root, photos, monkeypatch):
    for name in ("red0.jpg", "red1.jpg", "red2.jpg"):
        (root / "val/red" / name).write_bytes(b"damaged")
    train_in_this_process(monkeypatch)
    arguments = ["--skip-audit", "--seeds=1", *tiny, f"data.root='{root}'", "precision=fp32", "train.max_steps=1"]
    with pytest.raises(UserError, match="Repair them"):
        main([*arguments, "data.max_damaged=0.5"])
    shutil.copytree(photos / "val", root / "val", dirs_exist_ok=True)
    assert main([*arguments, "data.max_damaged=0.5"]) == 4


def test_a_study_is_found_again_in_a_default_folder_of_another_digest(study, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folder = Path(shutil.copytree(study.folder, "runs/parity_resnet18_0123abcd"))
    arguments = [each for each in study.arguments if not each.startswith("run.dir")]
    monkeypatch.setattr("halfstep.scripts.parity.study.Process", Mock(side_effect=UserError("it would train")))
    assert main(arguments) == study.code
    assert f"Comparing, in {folder}" in capsys.readouterr().out
    with pytest.raises(UserError, match="it would train"):
        main([*arguments, "optim.lr=0.123"])


def test_tensorboard_finds_each_run_under_its_arm_and_nothing_else(study):
    names = {str(path.parent.relative_to(study.folder)) for path in study.folder.rglob("*tfevents*")}
    assert names == {f"{arm}/seed_{seed}" for arm in (BASELINE, CANDIDATE) for seed in SEEDS}


def test_a_runs_checkpoint_can_be_named_without_quotes():
    path = Arm("candidate", "ops=fused optim.milestones=[1,2] model.weights='grün'").run_folder(Path("runs"), 0)
    assert load_config([f"model.weights={path}"]).model.weights == str(path)


def test_a_finished_study_is_reported_again_with_no_training_or_scoring(study, capsys):
    gap = study.findings["top1_gap"]
    assert main([*study.arguments, "log.every_steps=1"]) == 3
    said = capsys.readouterr().out
    assert (said.count("already finished"), said.count("Scoring")) == (4, 0)
    assert study.findings["top1_gap"] == gap


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("optim.momentum=0.5", "optim.momentum=0.9, not 0.5"),
        ("--margin=50", "--margin=5.0, not 50.0"),
        ("--seeds=1", "--seeds=2, not 1"),
        ("--ranks=2", "--ranks=1, not 2"),
    ],
)
def test_a_changed_command_in_the_same_folder_is_refused(study, change, expected):
    with pytest.raises(UserError, match=expected):
        main([*study.arguments, change])


@pytest.mark.parametrize(
    ("change", "expected"), [("ops.loss=reference", "ops.loss=fused, not reference"), ("--ranks=2", "--ranks=1, not 2")]
)
def test_an_unfinished_first_run_does_not_resume_with_other_settings(study, tmp_path, change, expected):
    first, unfinished = study.folder / CANDIDATE / "seed_7", tmp_path / CANDIDATE / "seed_7"
    unfinished.mkdir(parents=True)
    for name in ("config.yaml", "checkpoints"):
        (unfinished / name).symlink_to(first / name)
    for name in (PLAN_FILE, LOCK_FILE):
        shutil.copy(study.folder / name, tmp_path)
    with pytest.raises(UserError, match=expected):
        main([*study.arguments, f"run.dir='{tmp_path}'", change])


def test_a_study_that_is_older_than_a_key_goes_on_as_it_began(study, tmp_path, monkeypatch):
    first = shutil.copytree(study.folder / CANDIDATE / "seed_7", tmp_path / CANDIDATE / "seed_7")
    for name in (PLAN_FILE, LOCK_FILE):
        shutil.copy(study.folder / name, tmp_path)
    (first / "result.json").unlink()
    monkeypatch.setattr("halfstep.scripts.parity.study.Process", process := Mock(side_effect=UserError("it trains")))
    config = OmegaConf.load(first / "config.yaml")
    del config.data.resize_on
    for recorded in ({}, {"resize_on": "host"}):  # as a release left the run, and once it has resumed
        OmegaConf.save(OmegaConf.merge(config, {"data": recorded}), first / "config.yaml")
        with pytest.raises(UserError, match="it trains"):
            main([*study.arguments, f"run.dir='{tmp_path}'"])
        assert "data.resize_on='host'" in process.call_args.args[0]


@pytest.mark.parametrize("name", ["scores.json", "study.json", "parity.png", "report.md"])
def test_the_users_own_files_are_not_replaced(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"has a {name} already"):
        main(["data=synthetic", f"--dir={tmp_path}"])


def test_adding_seeds_counts_as_another_test_unless_there_were_too_few_to_pass():
    assert [Plan({}, sizes, "").looks for sizes in ([1], [5], [2, 5], [3, 5, 8])] == [1, 1, 1, 3]


def test_the_audit_stops_a_study_before_anything_is_trained(study, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", small_resnet_site(tmp_path / "site", BROKEN_LOSS))
    with pytest.raises(UserError, match=r"ops\.loss=reference"):
        main([*study.overrides, f"run.dir='{tmp_path}'"])
    assert [path.parent.name for path in tmp_path.glob("*/seed_*")] == [CANDIDATE]
    assert not list(tmp_path.rglob("*.pt"))


def test_runs_from_elsewhere_get_the_same_findings_and_their_curves(study, elsewhere, photos, tmp_path):
    verdict = tmp_path / "verdict"
    assert main(["--margin=5", f"--dir={verdict}", "--runs", str(elsewhere), f"data.root={photos}", "device=cpu"]) == 3
    findings = json.loads((verdict / "parity.json").read_text())
    for figure in ("top1_gap", "top5_gap", "top1_gap_by_epoch", "throughput_ratio"):
        assert findings[figure] == study.findings[figure]
    gathered, original = (events_of(folder / CANDIDATE / "seed_8") for folder in (verdict, study.folder))
    for tag in ("val/top1", "perf/ips"):
        assert [(p.step, p.value) for p in gathered.Scalars(tag)] == [(p.step, p.value) for p in original.Scalars(tag)]


def test_runs_are_found_through_links_and_among_evaluations(elsewhere, tmp_path):
    (elsewhere / "3").symlink_to((elsewhere / "3").rename(tmp_path / "far away"))
    (evaluation := elsewhere / "0" / "eval").mkdir()
    for name in ("config.yaml", "result.json", "per_class.csv"):
        (evaluation / name).touch()
    assert [run.folder.name for run in find_runs([elsewhere], "")] == ["0", "1", "2", "3"]


def test_a_run_that_changed_its_ops_on_resuming_is_refused(switched):
    with pytest.raises(UserError, match=r"ops\.loss=portable after training with ops\.loss=reference"):
        require_eligible(Run(switched))


def test_a_run_may_resume_but_not_with_another_accumulation(tiny, folder):
    train(*tiny, "train.max_steps=1")
    train(*tiny, "train.max_steps=2")
    require_eligible(Run(folder))
    train(*tiny, "train.accumulate=2", "train.max_steps=3")
    with pytest.raises(UserError, match=r"train\.accumulate=2 after training with train\.accumulate=1"):
        require_eligible(Run(folder))


@pytest.mark.parametrize(
    ("job", "change", "expected"), [("0", {}, "=reference, not fused"), ("2", {"step": 28}, "step=28, not 32")]
)
def test_another_checkpoint_is_not_scored_as_a_runs_last(elsewhere, job, change, expected):
    wrong, folder = checkpoint_of(elsewhere / job) | change, elsewhere / "2" / "checkpoints"
    folder.unlink()
    folder.mkdir()
    torch.save(wrong, folder / "last.pt")
    with pytest.raises(UserError, match=expected):
        judge(elsewhere)


def test_runs_are_not_scored_on_a_damaged_copy_or_on_other_data(runs, root, tmp_path):
    def score():
        Evaluator([f"data.root='{root}'", "data.workers=0", "device=cpu"], tmp_path / "scores.json").score(runs[0])

    for image in (root / "val" / "red").iterdir():
        image.write_bytes(b"")
    with pytest.raises(UserError, match="4 of the 13 validation images are damaged"):
        score()
    (root / "val" / "red" / "red0.jpg").unlink()
    with pytest.raises(UserError, match="12 validation images, not 48 and 13"):
        score()


def test_runs_on_other_training_images_are_refused(runs):
    other = changed(runs[-1])
    other.metadata = other.metadata | {"data_fingerprint": "other"}
    with pytest.raises(UserError, match="other names or labels"):
        pair_by_settings([*runs[:-1], other], ARMS, [])


@pytest.mark.parametrize(
    ("file", "content", "expected"),
    [
        ("result.json", None, "has not finished"),
        ("result.json", "{}", "are damaged, or not halfstep's: 'top1' is missing"),
        ("config.yaml", "[", "are damaged, or not halfstep's: while parsing"),
        ("metrics.jsonl", None, "metrics.jsonl is missing"),
        ("checkpoints", None, "last.pt is missing or damaged"),
    ],
)
def test_an_unfinished_or_damaged_run_is_never_just_left_out(elsewhere, file, content, expected):
    path = elsewhere / "2" / file
    path.write_text(content) if content else path.unlink()
    with pytest.raises(UserError, match=expected):
        judge(elsewhere)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"settings": {"optim.lr": 0.5}}, "optim.lr=0.5, not 0.004"),
        ({"settings": {"ops.accuracy": "reference"}}, "ops.accuracy=reference, not fused"),
        ({"settings": {"from.a_later_release": True}}, "from.a_later_release=True, not None"),
        ({"without": "ops.loss"}, "ops.loss=reference, not fused"),
        ({"ranks": 8}, "ranks=8, not 1"),
        ({"backends": {"loss": "reference"}}, "backends.loss=reference, not portable"),
    ],
)
def test_runs_that_differ_in_anything_else_are_refused(runs, change, expected):
    with pytest.raises(UserError, match=expected):
        pair_by_settings([*runs[:-1], changed(runs[-1], **change)], ARMS, [])


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [([0, 1, 3], "no run with seed=8"), ([0, 1], "no run is the candidate"), ([0, 0, 3], "the same arm with seed=7")],
)
def test_runs_that_do_not_pair_up_are_refused(runs, chosen, expected):
    with pytest.raises(UserError, match=expected):
        pair_by_settings([changed(runs[index]) for index in chosen], ARMS, [])


def test_runs_older_than_a_key_are_judged(runs):
    older = [changed(run, without="ops.accuracy") for run in runs]
    older = [changed(run, {"data.resize_on": "host"}) for run in older]  # as a release's study has its later runs
    older[0] = changed(changed(older[0], without="optim.nesterov"), without="data.resize_on")
    assert [(old.seed, new.seed) for old, new in pair_by_settings(older, ARMS, [])] == [(7, 7), (8, 8), (9, 9)]


def test_derived_keys_follow_the_compared_ones(study, runs):
    arms = [Arm("baseline", "train.batch_size=12"), Arm("candidate", "train.batch_size=24")]
    doubled = changed(runs[3], settings_of(load_config([*study.overrides, "ops=reference", "train.batch_size=24"])))
    assert doubled.settings["optim.lr"] == 2 * runs[0].settings["optim.lr"]
    assert pair_by_settings([doubled, runs[0]], arms, []) == [(runs[0], doubled)]
    with pytest.raises(UserError, match=r"optim\.lr=0\.5"):
        pair_by_settings([changed(doubled, {"optim.lr": 0.5}), runs[0]], arms, [])


@pytest.mark.parametrize(
    ("baseline", "candidate", "circumstances", "verdict", "reason"),
    [
        ([76, 77, 75], [76.1, 76.9, 75], {}, "equivalent", "within 0.3 points"),
        ([76, 77, 75], [76.1, 76.9, 75], {"look": 2}, "equivalent", "within 0.3 points"),
        ([76, 77, 75], [76.1, 76.9, 75], {"look": 3}, "inconclusive", "seeds in all"),
        ([76, 77, 75], [73.8, 74.9, 72.7], {}, "different", "below the baseline's"),
        ([76, 77, 75], [76.5, 76.6, 75], {}, "inconclusive", "If there is no true gap, a verdict needs about 26"),
        ([76, 77, 75], [76, 77, 75], {"images": 100}, "inconclusive", "seeds in all"),
        ([10, 10, 10], [10, 10, 10], {}, "inconclusive", "too close to guessing"),
        ([76, 77, 75], [76, 77, 75], {"diverged": True}, "inconclusive", "diverged"),
    ],
)
def test_the_verdict_is_equivalent_only_with_enough_evidence(runs, baseline, candidate, circumstances, verdict, reason):
    findings = findings_if(runs, baseline, candidate, **circumstances)
    assert findings.verdict == verdict
    assert reason in findings.reason


def test_arms_that_trained_on_the_same_backends_do_not_pass(runs):
    stock = runs[0].result["backends"]
    alike = [changed(run, backends=stock | {"accuracy": run.result["backends"]["accuracy"]}) for run in runs]
    assert "same backends" in findings_if(alike, [76, 77, 75], [76, 77, 75]).reason


def test_the_report_says_that_an_ema_was_not_scored(runs):
    averaged = [changed(run, {"ema.decay": 0.9}) for run in runs]
    assert any("EMA" in note for note in findings_if(averaged, [76, 77, 75], [76, 77, 75]).notes)


def test_one_seed_is_reported_as_too_few(runs):
    findings = findings_if(runs[::3], [76], [76])
    assert (findings.verdict, findings.seeds_needed) == ("inconclusive", 3)
    assert "nan" not in report.markdown(findings, "plot.png") + report.summary(findings)


def test_the_users_text_is_escaped(runs):
    text = "a|b `c` <img> it's ${d} \\"
    arms = [ARMS[0], Arm("candidate", text)]
    page = report.markdown(findings_if(runs, [76, 77, 75], [76, 77, 75], arms=arms), "plot.png")
    assert "| `` a\\|b `c` <img> it's ${d} \\ `` |" in page
    assert load_config([as_override("run.dir", text)]).run.dir == text


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--margin=nan"], "between 0 and 100"),
        (["--seeds=0"], "1 or more"),
        (["runs/a"], "put --runs before"),
        (["--runs", "nowhere"], "no run in nowhere"),
        (["--runs", ".", "--seeds=3"], "trains nothing"),
        (["ops=apex"], "Set it in --baseline or --candidate"),
        (["--baseline=ops.loss=fused"], "nothing to compare"),
        (["--candidate=ops=reference data.workers=3"], "nothing to compare"),
        (["--candidate=ops=reference ops.accuracy=fused"], "does not change the plain weights"),
        (["--candidate=ops=reference ema.decay=0.9"], "does not change the plain weights"),
        (["--candidate=data.holdout=0.1"], "same data.holdout"),
        (["mode=eval"], "compares training runs"),
        (["--candidate=seed=1"], "same seed"),
        (["--candidate=data=synthetic"], "same data.name"),
        (["--candidate='"], "cannot read --candidate"),
        (["audit.at_start=false"], "--skip-audit"),
        (["data=synthetic", "--ranks=3"], "Try train.batch_size=255"),
        (["--dir=a", "run.dir=b"], "Keep one"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(arguments, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=expected):
        main(arguments)
    assert not any(tmp_path.iterdir())
