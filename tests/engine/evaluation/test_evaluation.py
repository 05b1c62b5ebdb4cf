import os
import shutil

import pytest
import torch
import yaml
from PIL import Image

from halfstep.data.errors import DataError
from halfstep.engine import evaluation
from halfstep.engine.config.cli import load_config
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.text import printable
from halfstep.models.imagenet import SYNSETS
from tests.support.evaluations import (
    assert_precision_and_f1,
    evaluate,
    files_in,
    on,
    rows_of,
    val_folders,
    with_fixed_logits,
)
from tests.support.runs import COLOURS, checkpoint_of, events_of, halfstep, result_of, train
from tests.support.weights import named, random_state, saved, timm_folder

COUNTS = ("correct1", "correct5", "val_images", "loss")


def test_a_checkpoint_gives_the_counts_of_its_run_and_leaves_the_run_alone(small_resnet, tiny, tmp_path):
    trained, folder = train(*tiny, "data.eval_size=32", "data.eval_resize=33", "precision=bf16"), tmp_path / "run"
    before = files_in(folder)
    for overrides in ([], tiny[:-1]):  # alone, and added to the command that trained
        result = evaluate(folder / "checkpoints" / "last.pt", folder, *overrides)
        assert [result[key] for key in COUNTS] == [trained[key] for key in COUNTS]
        assert (result["preprocessing"]["size"], result["preprocessing"]["resize"]) == (32, 33)
    assert before.items() <= files_in(folder).items()
    assert result_of(folder / "eval")["correct1"] == trained["correct1"]
    assert len(list((folder / "eval").glob("events.*"))) == 1

    result = evaluate(folder, tmp_path / "other", "data.image_size=64", "precision=fp32", "audit.at_start=true")
    assert (result["preprocessing"]["size"], result["preprocessing"]["resize"]) == (64, 66)
    assert (result["precision"], result["audit"]) == ("fp32", "passed")
    with pytest.raises(UserError, match="use model=resnet18"):
        evaluate(folder, tmp_path / "other", "model=resnet50")


def test_ema_and_a_resize_can_be_chosen(small_resnet, tiny, photos, tmp_path):
    trained = train(*tiny, "ema.decay=0.9", "ema.every_steps=1")
    weights, folder = tmp_path / "run" / "checkpoints" / "last.pt", tmp_path / "eval"
    averaged = evaluate(weights, folder, "model.use_ema=true")
    assert averaged["top1"] == trained["ema_top1"]
    assert averaged["loss"] != trained["loss"]
    assert evaluate(weights, folder, *on(photos), "data.eval_resize=40")["preprocessing"]["size"] == 24
    with pytest.raises(UserError, match="smaller than the crop of 24"):
        evaluate(weights, folder, "data.eval_resize=16")


@pytest.mark.sweep
def test_the_command_line_overrides_the_weights_fit_and_statistics(small_resnet, photos, tmp_path):
    stated = {"input_size": [3, 28, 28], "crop_pct": 0.8, "crop_mode": "border", "mean": [0.5] * 3, "std": [0.25] * 3}
    weights = timm_folder(tmp_path / "weights", random_state(), pretrained_cfg=stated, label_names=list(COLOURS))
    cases = {
        "seed=0": ("pad", 35, 0.5, 0.25),
        "data.fit=squash": ("squash", 28, 0.5, 0.25),
        "data.fit=squash data.eval_resize=30": ("squash", 30, 0.5, 0.25),
        "data.fit=crop": ("crop", 32, 0.5, 0.25),
        "data.mean=[0,0,0]": ("pad", 35, 0, 0.25),
        "data.std=[1,1,1]": ("pad", 35, 0.5, 1),
    }
    losses = set()
    for overrides, expected in cases.items():
        result = evaluate(weights, tmp_path / "eval", *on(photos), "precision=fp32", *overrides.split())
        used = result["preprocessing"]
        assert (used["fit"], used["resize"], used["mean"][0], used["std"][0]) == expected
        losses.add(result["loss"])
    assert len(losses) == len(cases)


def test_a_holdout_applies_only_to_the_dataset_it_was_taken_from(small_resnet, tiny, photos, tmp_path):
    trained = train(*tiny, "data.holdout=0.25", "train.epochs=1")
    moved = shutil.copytree(photos, tmp_path / "moved")
    assert evaluate(tmp_path / "run", tmp_path / "eval", *on(moved / "train"))["loss"] == trained["loss"]
    assert evaluate(tmp_path / "run", tmp_path / "eval", *on(photos))["val_images"] == 13
    slim = {key: checkpoint_of(tmp_path / "run")[key] for key in ("format", "classes", "model", "config")}
    assert evaluate(saved(slim, tmp_path / "slim.pt"), tmp_path / "eval")["val_images"] == trained["val_images"]
    shutil.rmtree(moved / "train")
    assert evaluate(tmp_path / "run", tmp_path / "eval", *on(moved))["val_images"] == 13


@pytest.mark.parametrize("ops", ["fused", "reference"])
def test_the_tables_add_up_to_the_result_even_with_ties_and_damage(small_resnet, tmp_path, ops):
    counts = dict(zip("abcdefg", (1, 2, 3, 4, 1, 2, 3), strict=True))
    root = val_folders(tmp_path / "data", counts)
    (root / "val" / "a" / "broken.png").write_text("no image")
    weights = named(with_fixed_logits([0] * 7), tmp_path / "weights.pt", counts)
    result = evaluate(weights, tmp_path, *on(root), f"ops={ops}", "data.image_size=24", "train.batch_size=5")
    images, classes = rows_of(tmp_path / "predictions.csv"), rows_of(tmp_path / "per_class.csv")
    assert (result["val_images"], result["damaged_val_images"], len(images)) == (17, 1, 17)
    for k in "15":
        assert sum(int(row[f"top{k}"]) for row in images) == result[f"correct{k}"]
        assert sum(int(row[f"correct{k}"]) for row in classes) == result[f"correct{k}"]
    assert sum(int(row["images"]) for row in rows_of(tmp_path / "confused_pairs.csv")) == 16 - result["correct1"]
    assert [(row["file"], row["prediction_1"]) for row in images if row["damage"]] == [("val/a/broken.png", "")]
    assert_precision_and_f1(tmp_path)
    assert sum(row["precision"] == "" for row in classes) == 6  # those that are never predicted


def test_precision_counts_the_mistakes_that_other_classes_make(small_resnet, tiny, root, tmp_path):
    train(*tiny, "train.epochs=4")
    for source, target in (("red/red0.jpg", "blue"), ("red/red1.jpg", "green"), ("blue/blue0.jpg", "red")):
        shutil.move(root / "val" / source, root / "val" / target)
    evaluate(tmp_path / "run", tmp_path / "eval", *on(root))
    assert_precision_and_f1(tmp_path / "eval")
    assert any(row["top1"] != row["precision"] != "" for row in rows_of(tmp_path / "eval" / "per_class.csv"))


def test_the_picture_of_mistakes_tells_files_apart_by_the_end_of_a_long_name(small_resnet, tmp_path):
    weights, pictures = named(with_fixed_logits([0, 1]), tmp_path / "weights.pt", ["a", "b"]), []
    root = val_folders(tmp_path / "data", {"a": 1})
    for end in "12":
        next((root / "val" / "a").iterdir()).rename(root / "val" / "a" / f"{'long' * 30}{end}.png")
        evaluate(weights, tmp_path / "eval", *on(root), "data.image_size=24")
        pictures.append((tmp_path / "eval" / "mistakes.png").read_bytes())
    assert pictures[0] != pictures[1]


def test_some_synsets_map_to_imagenets_indices(small_resnet, tmp_path):
    root = val_folders(tmp_path / "data", {SYNSETS[65]: 3, SYNSETS[970]: 1})
    weights = saved(with_fixed_logits(4 * torch.eye(1000)[65] + torch.eye(1000)[970]), tmp_path / "weights.pt")
    result = evaluate(weights, tmp_path, *on(root), "data.image_size=24")
    assert (result["correct1"], result["correct5"], result["num_classes"]) == (3, 4, 1000)
    assert [(row["index"], row["top1"]) for row in rows_of(tmp_path / "per_class.csv")] == [
        ("970", "0.0"),
        ("65", "100.0"),
    ]
    assert events_of(tmp_path).Tags()["images"] == ["val/worst_mistakes"]

    with pytest.raises(DataError, match="not trained on: n00000001"):
        evaluate(weights, tmp_path, *on(val_folders(root, {"n00000001": 1})))
    with pytest.raises(UserError, match="1,000 unnamed classes"):
        evaluate(weights, tmp_path, *on(val_folders(tmp_path / "pets", {"cat": 1, "dog": 1})))


def test_an_ambiguous_class_name_is_refused(small_resnet, tmp_path):
    weights = timm_folder(tmp_path / "weights", with_fixed_logits([0, 1, 0]), label_names=["crane", "cat", "crane"])
    root = val_folders(tmp_path / "data", {"cat": 1})
    assert evaluate(weights, tmp_path, *on(root), "data.image_size=24")["top1"] == 100
    with pytest.raises(UserError, match="2 classes called crane"):
        evaluate(weights, tmp_path, *on(val_folders(root, {"crane": 1})))


def test_the_users_own_predictions_are_not_replaced(small_resnet, photos, tmp_path):
    (tmp_path / "predictions.csv").write_text("mine")
    evaluate(named(random_state(), tmp_path / "weights.pt"), tmp_path, *on(photos), "data.image_size=24")
    assert (tmp_path / "predictions.csv").read_text() == "mine"
    assert len(rows_of(tmp_path / "eval" / "predictions.csv")) == 13


def test_untrusted_names_are_escaped(small_resnet, tmp_path, capsys):
    classes = ["=1+1", "<img src=x>```\n# [a](b)", "\x1b[31mred"]
    root = val_folders(tmp_path / "data", dict.fromkeys(classes, 1))
    shutil.copy(root / "val/=1+1/0.png", root / "val/=1+1" / os.fsdecode(b"caf\xe9.png"))
    evaluate(timm_folder(tmp_path / "weights", with_fixed_logits([0, 0, 1]), label_names=classes), tmp_path, *on(root))
    rows = rows_of(tmp_path / "predictions.csv")
    assert {row["label"] for row in rows} == {"'=1+1", r"<img src=x>```\n# [a](b)", r"\x1b[31mred"}
    assert r"val/=1+1/caf\xe9.png" in {row["file"] for row in rows}
    assert "\x1b" not in capsys.readouterr().out

    from tensorboard.plugin_util import markdown_to_safe_html

    for table in ("per_class", "confused_pairs", "worst_mistakes"):
        (event,) = events_of(tmp_path).Tensors(f"val/{table}/text_summary")
        html = markdown_to_safe_html(event.tensor_proto.string_val[0])
        assert "&lt;img src=x&gt;" in html
        assert html.count("<") == 4  # <pre><code> and their closing tags


def test_printable_keeps_non_latin_text():
    assert printable("ひまわり\u3000café") == "ひまわり\u3000café"
    assert printable("a\u202eb\x9b") == r"a\u202eb\x9b"


def test_a_score_of_overflows_is_refused(small_resnet, tmp_path):
    weights = named(with_fixed_logits([1e6, 0]), tmp_path / "weights.pt", "ab")
    data = [*on(val_folders(tmp_path / "data", {"a": 1, "b": 1})), "data.image_size=24", "data.max_damaged=1"]
    with pytest.raises(UserError, match=r"outputs for 2 hold an inf or a NaN\. Try precision=fp32"):
        evaluate(weights, tmp_path, *data)
    assert not (tmp_path / "result.json").exists()
    assert evaluate(weights, tmp_path, *data, "precision=fp32")["non_finite_val_images"] == 0


def test_a_few_overflows_are_counted(small_resnet, tmp_path, capsys):
    state = random_state(classes=2)
    state["conv1.weight"].sign_().mul_(6e4)  # which only a black image survives, since it is normalised to zero
    root = val_folders(tmp_path / "data", {"a": 1, "b": 0})
    for number in range(3):
        Image.new("RGB", (30, 30)).save(root / "val" / "b" / f"{number}.png")
    weights = named(state, tmp_path / "w.pt", "ab")
    result = evaluate(weights, tmp_path, *on(root), "data.image_size=24", "data.mean=[0,0,0]")
    assert (result["non_finite_val_images"], result["val_images"], result_of(tmp_path)["loss"]) == (1, 4, None)
    assert "1 images hold an inf or a NaN" in capsys.readouterr().out


@pytest.mark.parametrize(("damaged", "limit", "is_scored"), [(2, 0.01, False), (2, 0.5, True), (4, 1, False)])
def test_a_score_of_damaged_images_is_refused(small_resnet, tmp_path, damaged, limit, is_scored):
    root = val_folders(tmp_path / "data", {"a": 2, "b": 2})
    for path in sorted(root.rglob("*.png"))[:damaged]:
        path.write_text("no image")
    weights = named(with_fixed_logits([0, 1]), tmp_path / "w.pt", "ab")
    arguments = weights, tmp_path, *on(root), f"data.max_damaged={limit}"
    if is_scored:
        assert evaluate(*arguments, "data.image_size=24")["top1"] == 50
    else:
        with pytest.raises((UserError, DataError), match=rf"(?s){damaged} of the 4 validation images.*a/0\.png"):
            evaluate(*arguments, "data.image_size=24")
    assert (tmp_path / "result.json").exists() == is_scored


@pytest.mark.parametrize(
    "name", ["config.yaml", "result.json", "predictions.csv", "per_class.csv", "confused_pairs.csv", "mistakes.png"]
)
def test_a_file_that_is_put_into_an_evaluations_folder_is_not_replaced(small_resnet, photos, tmp_path, name):
    arguments = named(random_state(), tmp_path / "weights.pt"), tmp_path / "eval", *on(photos), "data.image_size=24"
    evaluate(*arguments)
    (tmp_path / "eval" / name).write_text("mode: eval\nfile,label\n")
    before = files_in(tmp_path / "eval")
    with pytest.raises(UserError, match=f"holds {name}, which"):
        evaluate(*arguments)
    assert files_in(tmp_path / "eval") == before


def test_only_an_evaluations_own_events_are_replaced(small_resnet, photos, tmp_path):
    (theirs := tmp_path / "events.out.tfevents.1.host.eval").write_text("mine")
    for _ in range(2):
        evaluate(named(random_state(), tmp_path / "weights.pt"), tmp_path, *on(photos), "data.image_size=24")
    assert theirs.read_text() == "mine"
    assert len(list(tmp_path.glob("events.*"))) == 2


def test_a_root_alone_is_read_as_a_folder(small_resnet, tiny, photos, tmp_path):
    train(*tiny, "train.max_steps=1")
    other = val_folders(tmp_path / "other", {"red": 2, "blue": 1})
    bare = named(random_state(), tmp_path / "weights.pt")
    for weights, root, extra in (
        (tmp_path / "run", other, []),
        (bare, photos, []),
        (bare, photos, ["data.eval_size=40"]),
    ):
        used = []
        for data in (on(root), on(root)[1:]):
            result = evaluate(weights, tmp_path / "eval", *data, *extra)
            used.append((result, yaml.safe_load((tmp_path / "eval" / "config.yaml").read_text())["data"]))
        assert used[0] == used[1]
    with pytest.raises(UserError, match=r"data=demo does not read data\.root"):
        evaluate(bare, tmp_path / "eval", "data=demo", *on(photos)[1:])


def test_it_needs_weights(tmp_path):
    with pytest.raises(UserError, match=r"Add model\.weights=.*checkpoints/best\.pt"):
        evaluation.evaluate(load_config(["mode=eval", "device=cpu", f"run.dir='{tmp_path}'"]), [])


@pytest.mark.sweep
def test_two_ranks_count_each_image_once(photos, tmp_path):
    root = shutil.copytree(photos / "val", tmp_path / "data" / "val").parent
    (root / "val" / "red" / "red1.jpg").write_bytes(b"")
    weights = named(random_state(), tmp_path / "weights.pt")
    shared = [*on(root), "data.image_size=24"]
    alone = evaluate(weights, tmp_path / "one", *shared, "train.batch_size=5")
    arguments = ["mode=eval", "device=cpu", f"model.weights={weights}", f"run.dir={tmp_path / 'two'}", *shared]
    printed = halfstep(*arguments, "train.batch_size=10", ranks=2).stdout
    assert printed.count("done:") == 1
    assert [result_of(tmp_path / "two")[key] for key in COUNTS] == pytest.approx([alone[key] for key in COUNTS])
    assert rows_of(tmp_path / "two" / "predictions.csv") == rows_of(tmp_path / "one" / "predictions.csv")
    assert rows_of(tmp_path / "two" / "per_class.csv") == rows_of(tmp_path / "one" / "per_class.csv")
