"""No wait for data is endless, and a run that gives up has saved."""

import multiprocessing
import os
import signal
import threading
import time
from multiprocessing.context import ForkProcess

import pytest
import torch

from halfstep import engine
from halfstep.data.batches import TrainImages
from halfstep.data.errors import DataError
from halfstep.data.loader import load_batches
from halfstep.data.readers import open_index
from halfstep.data.sampler import TrainSampler
from halfstep.data.waiting import Timeout, raise_if_cancelled, watched
from halfstep.scripts import check_data, pack, predict
from tests.support.runs import ROOT, At, checkpoint_of, finish, start, train, wait_for_step

pytestmark = pytest.mark.usefixtures("small_resnet_everywhere")


def workers_left():
    """Loader workers are forked. Other tests keep a spawned process to compile kernels in."""
    return [child for child in multiprocessing.active_children() if isinstance(child, ForkProcess)]


def stall(path):
    """Opening a FIFO never returns, like a read from a stalled mount. Returns a function that undoes it."""
    kept = path.with_name(".kept")
    os.link(path, kept)
    os.mkfifo(fifo := path.with_name(".fifo"))
    fifo.replace(path)

    def undo():
        writer = os.open(path, os.O_RDWR)  # which frees the threads that are stuck on it
        kept.replace(path)
        os.close(writer)

    return undo


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.sample("train-0")
def test_a_read_that_hangs_is_named_and_the_run_resumes_from_its_save(tiny, root, folder, split, workers):
    settings, undo = [*tiny, f"data.root='{root}'", "train.epochs=5", f"data.workers={workers}"], []
    settings.append("eval.cache=false")  # or the file would be read only once
    victim = root / split / "red/red1.jpg"
    with pytest.raises(engine.UserError, match=f"(?s)reading {victim} hangs.*data.timeout_seconds=3.*saved at") as stop:
        engine.train([*settings, "data.timeout_seconds=3"], callbacks=[At(4, lambda _: undo.append(stall(victim)))])
    assert f"saved at step {checkpoint_of(folder)['step']}." in str(stop.value)
    assert not workers_left()
    undo[0]()
    assert train(*settings)["loss"] == train(*settings, f"run.dir='{folder}2'")["loss"]


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (1, 2), (2, 0), (2, 1)])
@pytest.mark.sweep
def test_sigterm_saves_a_run_that_is_waiting_for_data(tiny, root, folder, ranks, workers):
    victim = root / "val/red/red1.jpg"
    settings = [*tiny, f"data.root='{root}'", f"data.workers={workers}", "log.every_steps=1"]
    stall(victim)
    job = start(ROOT / "train.py", *settings, ranks=ranks)
    trainer = wait_for_step(job, 4)
    with pytest.raises(Exception, match="timed out"):
        job.wait(3)
    trainer.terminate()
    log = finish(job, code=128 + signal.SIGTERM if ranks == 1 else 1).stdout
    assert "stopped by SIGTERM at step 4, and saved" in log
    assert checkpoint_of(folder)["step"] == 4


@pytest.mark.sweep
def test_one_ranks_stall_stops_all_ranks_after_a_save(tiny, root, folder):
    settings = [*tiny, f"data.root='{root}'", "train.epochs=500", "log.every_steps=1", "data.timeout_seconds=3"]
    job = start(ROOT / "train.py", *settings, ranks=2)
    wait_for_step(job, 2)
    stall(root / "train/red/red1.jpg")
    stderr = finish(job, code=1).stderr
    assert "red1.jpg hangs" in stderr
    assert f"saved at step {checkpoint_of(folder)['step']}." in stderr


def test_an_evaluation_names_the_read_that_hangs(tiny, root, folder):
    train(*tiny, f"data.root='{root}'", "train.max_steps=1")
    undo = stall(root / "val/red/red1.jpg")
    with pytest.raises(DataError, match=r"red1\.jpg hangs"):
        engine.train(["mode=eval", f"model.weights='{folder}'", f"run.dir='{folder}'", "data.timeout_seconds=1"])
    undo()


@pytest.mark.parametrize(("command", "options"), [(check_data, []), (pack, []), (pack, ["--raw"])])
@pytest.mark.sweep
def test_a_command_names_the_read_that_hangs(root, tmp_path, command, options):
    undo, destination = stall(root / "train/red/red1.jpg"), [str(tmp_path / "packed")] * (command is pack)
    arguments = [str(root), *destination, *options, "--workers=1"]
    with pytest.raises(DataError, match=r"red1\.jpg hangs.*\n.*--timeout-seconds=2"):
        command.main([*arguments, "--timeout-seconds=2"])
    undo()
    assert command.main(arguments) == 0


@pytest.mark.parametrize(
    ("command", "file"),
    [("train", "train.txt"), ("eval", "val-0.tar"), ("check-data", "train-0.tar"), ("pack", "train-0.parquet")],
)
def test_a_read_that_hangs_while_indexing_is_named(tiny, folder, tmp_path, command, file):
    (root := tmp_path / "stalled").mkdir()
    (victim := root / file).touch()
    undo, settings = stall(victim), [f"data.root='{root}'", "data.timeout_seconds=1"]
    if command == "eval":
        train(*tiny, "train.max_steps=1")
    attempt = {
        "train": lambda: engine.train([*tiny, *settings]),
        "eval": lambda: engine.train(["mode=eval", f"model.weights='{folder}'", f"run.dir='{folder}'", *settings]),
        "check-data": lambda: check_data.main([str(root), "--timeout-seconds=1"]),
        "pack": lambda: pack.main([str(root), str(tmp_path / "packed"), "--timeout-seconds=1"]),
    }[command]
    with pytest.raises(DataError, match=f"reading {victim} hangs"):
        attempt()
    undo()


def test_predict_names_the_read_that_hangs(tiny, root, folder):
    train(*tiny, "train.max_steps=1")
    undo = stall(victim := root / "val/red/red1.jpg")
    with pytest.raises(DataError, match=f"reading {victim} hangs.*\n.*--timeout-seconds=1"):
        predict.main([str(folder), str(victim), "--timeout-seconds=1"])
    undo()


def test_an_evaluation_does_not_go_on_without_the_training_list_that_hangs(tiny, root, folder, tmp_path):
    train(*tiny, f"data.root='{root}'", "data.holdout=0.25", "train.max_steps=1")
    (copy := tmp_path / "copy").mkdir()
    (copy / "val").symlink_to(root / "val")
    (victim := copy / "train-0.tar").touch()
    undo, settings = stall(victim), [f"data.root='{copy}'", f"run.dir='{folder}'", "data.timeout_seconds=1"]
    with pytest.raises(DataError, match=f"reading {victim} hangs"):
        engine.train(["mode=eval", f"model.weights='{folder}'", *settings])
    undo()


@pytest.mark.sweep
def test_ranks_do_not_take_turns_at_an_archive_that_hangs(tiny, tmp_path):
    (root := tmp_path / "stalled").mkdir()
    os.mkfifo(root / "train-0.tar")
    job = start(ROOT / "train.py", *tiny, f"data.root='{root}'", "data.timeout_seconds=20", ranks=2)
    assert finish(job, code=1).stderr.count("train-0.tar hangs") == 1


def test_work_that_gets_on_may_outlast_the_limit():
    def slow_listing():
        return [time.sleep(0.1) or sum(range(10**5)) for _ in range(25)]

    with Timeout(1).applied():
        assert len(watched(slow_listing)()) == 25


def test_ctrl_c_ends_the_watched_work_too():
    ended = []

    def endless_listing():
        try:
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2)
            while True:
                raise_if_cancelled()
                time.sleep(0.01)
        finally:
            ended.append(True)

    before = signal.signal(signal.SIGUSR2, signal.default_int_handler)  # a background job ignores SIGINT
    with pytest.raises(KeyboardInterrupt), Timeout(60).applied():
        watched(endless_listing)()
    signal.signal(signal.SIGUSR2, before)
    assert ended


def batches_from_two_workers(photos, tmp_path, **options):
    source = TrainImages(open_index(photos, cache=tmp_path).train, 24)
    return load_batches(source, TrainSampler(48, 4, 0).requests(range(20)), 4, workers=2, timeout=Timeout(3), **options)


@pytest.mark.sweep
def test_a_worker_that_hangs_on_no_file_is_named(photos, tmp_path, monkeypatch):
    real, (_, second) = TrainImages.load, TrainSampler(48, 4, 0).requests(range(2))

    def load(*arguments):
        if arguments[1] == second:
            os.kill(os.getpid(), signal.SIGSTOP)
        return real(*arguments)

    monkeypatch.setattr(TrainImages, "load", load)
    with pytest.raises(DataError, match=r"loader worker 1 \(process \d+\) has given nothing for 3 seconds\.\n"):
        list(batches_from_two_workers(photos, tmp_path))
    assert not workers_left()


def test_pinned_batches_are_pinned_for_this_ranks_card_and_outlive_their_slots(photos, tmp_path, monkeypatch):
    cards, pinned_at, empty = {}, {}, torch.empty

    def allocate(*shape, pin_memory=False, **options):
        tensor = empty(*shape, **options)
        if pin_memory:
            pinned_at[tensor.data_ptr()] = cards[threading.current_thread()]
        return tensor

    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", lambda card: cards.update({threading.current_thread(): card}))
    monkeypatch.setattr(torch, "empty", allocate)
    pinned, plain = (list(batches_from_two_workers(photos, tmp_path, pinned=each)) for each in (True, False))
    torch.testing.assert_close([each.batch for each in pinned], [each.batch for each in plain], rtol=0, atol=0)
    assert pinned_at == {tensor.data_ptr(): 3 for each in pinned for tensor in each.batch}
