import csv
import io
import json
import shutil
import signal

import pytest
from PIL import Image

from halfstep.engine.config.cli import load_config, plain_errors
from halfstep.engine.evaluation import evaluate
from halfstep.engine.runtime.errors import UserError
from halfstep.scripts import predict
from tests.support.evaluations import rows_of, with_fixed_logits
from tests.support.runs import ROOT, start, train
from tests.support.weights import hub_weights, random_state, timm_folder


def answers(capsys, *arguments, code=0):
    capsys.readouterr()
    assert predict.main([*map(str, arguments), "--json", "--device=cpu"]) == code
    return json.loads(capsys.readouterr().out)


def test_it_agrees_with_an_evaluation(small_resnet, tiny, photos, tmp_path, capsys):
    train(*tiny, "train.epochs=1")
    overrides = [*tiny, f"model.weights='{tmp_path / 'run'}'", "precision=fp32"]
    evaluate(load_config(overrides), overrides)
    with (tmp_path / "run" / "eval" / "predictions.csv").open() as file:
        expected = {str(photos / row["file"]): row for row in csv.DictReader(file)}
    best = {answer["file"]: answer["predictions"][0] for answer in answers(capsys, tmp_path / "run", photos / "val")}
    assert best.keys() == expected.keys()
    for file, row in expected.items():
        assert best[file]["class"] == row["prediction_1"]
        assert best[file]["probability"] == pytest.approx(float(row["probability_1"]), abs=1e-4)


@pytest.mark.sweep
def test_a_closed_output_pipe_exits_quietly(photos, tmp_path):
    weights = timm_folder(tmp_path / "weights", random_state(), label_names=["a", "b", "c"])
    job = start(ROOT / "__main__.py", "predict", weights, photos / "val/red", "--size=24", "--device=cpu")
    job.stdout.close()
    assert (job.stderr.read(), job.wait()) == ("", 128 + signal.SIGPIPE)


def test_a_bad_file_does_not_affect_the_other_predictions(small_resnet, photos, tmp_path, capsys):
    weights = timm_folder(tmp_path / "weights", random_state(), label_names=["\x1b[2Ja", "b", "c"])
    (tmp_path / "notes.jpg").write_text("no image")
    files = [tmp_path / "notes.jpg", photos / "val/red/red0.jpg", "~$gone.jpg", "x" * 300]
    found = answers(capsys, weights, *files, "--top=2", code=1)
    errors = [answer.get("error") for answer in found]
    assert errors == ["it is no image", None, "No such file or directory", "File name too long"]
    assert len(found[1]["predictions"]) == 2

    assert predict.main([weights, str(files[1]), "--device=cpu"]) == 0
    assert r"%  \x1b[2Ja" in capsys.readouterr().out


def test_a_csv_has_a_row_for_every_file_and_replaces_nothing_unasked(small_resnet, photos, tmp_path, capsys):
    weights = timm_folder(tmp_path / "weights", with_fixed_logits([0, 2, 1]), label_names=["a", "=1+1", "c,d"])
    photo, table = shutil.copy(photos / "val/red/red0.jpg", tmp_path / "photo.jpg"), tmp_path / "out.csv"
    arguments = [weights, photo, "@gone.jpg", "--size=24", "--csv", table]
    found, _ = answers(capsys, *arguments, code=1)
    good, bad = rows_of(table)
    assert [good[f"prediction_{place}"] for place in "123"] == ["'=1+1", "c,d", "a"]
    assert float(good["probability_1"]) == pytest.approx(found["predictions"][0]["probability"], 1e-5)
    assert (good["file"], good["error"], "prediction_4" in good) == (str(photo), "", False)
    assert (bad["file"], bad["prediction_1"], bad["error"]) == ("'@gone.jpg", "", "No such file or directory")

    with pytest.raises(UserError, match="replace it with --force"):
        answers(capsys, *arguments)
    answers(capsys, *arguments, "--top=1", "--force", code=1)
    assert list(rows_of(table)[0]) == ["file", "prediction_1", "name_1", "probability_1", "error"]
    with pytest.raises(UserError, match="replaces only files that end in"):
        answers(capsys, weights, "--force", "--csv", photo, photo)


def test_every_file_left_out_is_counted_by_suffix(small_resnet, tmp_path, capsys):
    arguments = [timm_folder(tmp_path / "weights", random_state()), str(phone := tmp_path / "phone"), "--device=cpu"]
    (phone / "more").mkdir(parents=True)
    for name in ("b.HEIC", "more/c.heic", "d.mov", "README", ".e.jpg"):
        (phone / name).touch()
    counts = "2 .heic, 1 without a suffix, 1 .mov, 1 hidden"
    with pytest.raises(UserError, match=f"no images in {phone}. Left out: {counts}"):
        predict.main(arguments)
    Image.new("RGB", (9, 9)).save(phone / "a.jpg")
    assert predict.main([*arguments, "--json"]) == 0
    printed = capsys.readouterr()
    assert (len(json.loads(printed.out)), counts in printed.err) == (1, True)


def test_links_to_folders_are_followed_except_to_an_ancestor(small_resnet, photos, tmp_path, capsys):
    (links := tmp_path / "links").mkdir()
    (links / "red").symlink_to(photos / "val/red")
    (links / "up").symlink_to(tmp_path)
    Image.new("RGB", (9, 9)).save(tmp_path / "outside.png")
    found = answers(capsys, timm_folder(tmp_path / "weights", random_state()), links, "--size=24")
    assert [answer["file"] for answer in found] == [str(links / "red" / f"red{number}.jpg") for number in range(4)]


def test_a_nan_output_is_reported_as_an_error(small_resnet, photos, tmp_path, capsys):
    state = random_state()
    state["bn1.running_var"] *= -1
    (answer,) = answers(capsys, timm_folder(tmp_path, state), photos / "val/red/red0.jpg", "--size=24", code=1)
    assert "NaN" in answer["error"]


def test_without_a_gpu_the_advice_is_this_commands_option(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(UserError, match="add --device cpu"):
        predict.main(["weights.pt", "photo.jpg", "--device=cuda"])


def test_a_name_that_the_terminal_cannot_encode_is_escaped(small_resnet, photos, tmp_path, monkeypatch):
    weights = timm_folder(tmp_path, random_state(), label_names=["blau", "grün", "rot"])
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    with plain_errors():
        assert predict.main([weights, str(photos / "val/red/red0.jpg"), "--device=cpu"]) == 0
    assert rb"gr\xfcn" in terminal.buffer.getvalue()


def test_photos_are_turned_upright(small_resnet, photos, tmp_path, capsys):
    image, exif = Image.open(photos / "val/red/red0.jpg"), Image.Exif()
    exif[0x0112] = 6
    image.save(tmp_path / "a.png")
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "b.png", exif=exif)
    upright, turned = answers(capsys, timm_folder(tmp_path / "weights", random_state()), tmp_path, "--size=32")
    assert upright["predictions"] == turned["predictions"]


def test_public_weights_name_a_daisy(test_data, capsys):
    hub_weights("timm/resnet18.a1_in1k")
    daisies = sorted((test_data / "photos" / "daisy").iterdir())[:5]
    found = answers(capsys, "hf:timm/resnet18.a1_in1k", *daisies)
    best = [tuple(answer["predictions"][0][key] for key in ("index", "class", "name")) for answer in found]
    assert best.count((985, "n11939491", "daisy")) >= 3
