"""How a dataset's classes meet a classifier's outputs."""

import os

import pytest
import torch
from PIL import Image

from halfstep.data.errors import DataError
from halfstep.data.readers.settings import Reading
from halfstep.engine.evaluation.labels import open_labelled
from halfstep.engine.loading.datasets import Files
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.weights import open_weights
from halfstep.engine.weights.pretrained import load_for_training
from halfstep.models import build_model
from halfstep.models.imagenet import SYNSETS, english_name, indices_of
from tests.support.evaluations import assert_precision_and_f1, evaluate, on, rows_of, val_folders, with_fixed_logits
from tests.support.weights import classes_file, random_state, saved, timm_folder

pytestmark = pytest.mark.usefixtures("small_resnet")

ENGLISH = [english_name(synset) for synset in SYNSETS]
# As WordNet, Hugging Face and transformers have them: more names after a comma, and two cranes.
WORDNET = [f"{name}, other name" for name in ENGLISH]
WORDNET[134] = WORDNET[517] = "crane"
WORDNET[264], WORDNET[474] = "Cardigan, Cardigan Welsh corgi", "cardigan"
WORDNET[638], WORDNET[639] = "maillot", "maillot, tank suit"
KERAS = [name.partition(",")[0].replace(" ", "_") for name in WORDNET]
SPELLINGS = {
    "synsets": list(SYNSETS),
    "numbers": [str(index) for index in range(1000)],
    "padded": [f"{index:04}" for index in range(1000)],
    "torchvision": ENGLISH,
    "crane2": [*WORDNET[:517], "crane2", *WORDNET[518:]],
    "distinct": [f"crane ({index})" if name == "crane" else name for index, name in enumerate(WORDNET)],
    "number-and-name": [f"{index}_{name.lower()}" for index, name in enumerate(KERAS)],
    "synset-and-name": [f"{synset}-{name}" for synset, name in zip(SYNSETS, KERAS, strict=True)],
}
OWN = [f"product {index}" for index in range(1000)]


def folders(root, names):
    """Each holds an image that is named for the folder's place in `names`."""
    root.mkdir()
    Image.new("RGB", (24, 24)).save(image := root.with_suffix(".png"))
    for index, name in enumerate(names):
        (root / name).mkdir(exist_ok=True)
        os.link(image, root / name / f"{index}.png")
    return root


def listed(root, numbers, names=None):
    """Image `i.png` gets the label `numbers[i]`."""
    folders(root, ["val"] * len(numbers))
    (root / "val.txt").write_text("".join(f"val/{index}.png {number}\n" for index, number in enumerate(numbers)))
    if names:
        (root / "classes.txt").write_text("\n".join(names))
    return root


def imagenet_weights(tmp_path, names=None):
    return open_weights(timm_folder(tmp_path / "weights", random_state(classes=1000), label_names=names))


def labelled_in(root, split, weights):
    return open_labelled(Files(root, Reading()), split, weights)


def outputs_of(labelled):
    """The label of 0.png, of 1.png, and so on."""
    images = [int(name.rpartition("/")[2].removesuffix(".png")) for name in labelled.split.names]
    return [label for _, label in sorted(zip(images, labelled.split.labels.tolist(), strict=True))]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_usual_spelling_gives_imagenets_indices_in_any_order(spelling):
    assert indices_of(SPELLINGS[spelling][::-1]) == list(reversed(range(1000)))


def test_imagenets_own_order_settles_the_namesakes():
    assert indices_of(KERAS) == indices_of(WORDNET) == indices_of(["a fish", *ENGLISH[1:]]) == list(range(1000))


def test_wordnets_names_are_known(test_data):
    lines = (test_data / "imagenet-labels" / "synset_words.txt").read_text().splitlines()
    assert indices_of([line[10:] for line in lines]) == list(range(1000))
    backwards = indices_of([line[10:] for line in reversed(lines)])
    assert backwards[::-1] == [None if index in (134, 517) else index for index in range(1000)]


@pytest.mark.parametrize(
    ("classes", "indices"),
    [
        (["Sea_Lion", "crane", "maillot", "cardigan", "cat"], [150, None, None, None, None]),
        (["crane", "crane (machine)"], [134, 517]),
        (["crane", "crane (bird)"], [517, 134]),
        (["orange, fresh", "orange, rotten"], [None, None]),
        (["0", "7", "999"], [None] * 3),
        (["0", "1", "2"], [None] * 3),
        (["6", "11", "13"], [None] * 3),
        (["0", "1000"], [None] * 2),
    ],
)
def test_only_what_is_unambiguous_gets_an_index(classes, indices):
    assert indices_of(classes) == indices


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (None, "numbers"),
        (None, "torchvision"),
        (SPELLINGS["synsets"], "numbers"),
        (SPELLINGS["numbers"], "synsets"),
        (WORDNET, "numbers"),
        (WORDNET, "synsets"),
        (ENGLISH, "crane2"),
    ],
)
def test_imagenets_classes_meet_whatever_each_side_calls_them(tmp_path, theirs, ours):
    labelled = labelled_in(folders(tmp_path / "data", SPELLINGS[ours]), "val", imagenet_weights(tmp_path, theirs))
    assert outputs_of(labelled) == list(range(1000))


def test_weights_that_were_trained_on_numbers_sorted_as_text_keep_their_order(tmp_path):
    names = sorted(SPELLINGS["numbers"])
    labelled = labelled_in(folders(tmp_path / "data", SYNSETS[:11]), "val", imagenet_weights(tmp_path, names))
    assert outputs_of(labelled) == [names.index(str(index)) for index in range(11)]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([str(number) for number in range(1, 1001)], "devkit's IDs count from 1"),
        ([str(number) for number in range(200)], "a subset may have numbers of its own"),
        (KERAS, "more than one: crane, maillot"),
        (["tench", "goldfish", "some shark"], "more than one: some shark"),
    ],
)
def test_classes_that_only_look_like_imagenets_are_refused(tmp_path, names, cause):
    root = folders(tmp_path / "data", names)
    for theirs in (None, list(SYNSETS)):
        with pytest.raises(UserError, match=cause):
            labelled_in(root, "val", imagenet_weights(tmp_path, theirs))


def test_a_thousand_other_classes_are_refused_until_they_are_named(tmp_path):
    root = folders(tmp_path / "data", OWN)
    with pytest.raises(UserError, match=r"(?s)1,000 unnamed classes.*model\.classes=FILE"):
        labelled_in(root, "val", imagenet_weights(tmp_path))
    stated = open_weights(str(tmp_path / "weights"), classes_file=classes_file(tmp_path, OWN))
    assert outputs_of(labelled_in(root, "val", stated)) == list(range(1000))
    with pytest.raises(DataError, match="not trained on: product 0"):
        labelled_in(root, "val", imagenet_weights(tmp_path, list(SYNSETS)))


@pytest.mark.parametrize("layout", [folders, listed])
def test_some_numbers_are_imagenets_only_if_that_is_stated(layout, tmp_path):
    root = layout(tmp_path / "data", ["0", "65"])
    with pytest.raises(UserError, match=r"(?s)may not be ImageNet's indices.*model\.classes=FILE"):
        labelled_in(root, "val", imagenet_weights(tmp_path))
    stated = open_weights(str(tmp_path / "weights"), classes_file=classes_file(tmp_path, range(1000)))
    assert outputs_of(labelled_in(root, "val", stated)) == [0, 65]


def test_the_names_of_a_lists_numbers_win_over_imagenets_order(tmp_path):
    weights, right, backwards = imagenet_weights(tmp_path), list(range(1000)), list(reversed(range(1000)))
    cases = {"bare": (right, None), "reversed": (backwards, ENGLISH[::-1]), "odd": (right, ["a fish", *KERAS[1:]])}
    for name, case in cases.items():
        labelled = labelled_in(listed(tmp_path / name, *case), "val", weights)
        assert outputs_of(labelled) == right
    with pytest.raises(UserError, match=r"(?s)nothing says which.*model\.classes=FILE"):
        labelled_in(listed(tmp_path / "own", right, OWN), "val", weights)
    with pytest.raises(UserError, match="more than one: crane"):
        labelled_in(listed(tmp_path / "unclear", backwards, KERAS[::-1]), "val", weights)


def test_a_validation_lists_numbers_are_named_by_the_training_list(tmp_path):
    root = listed(tmp_path / "data", list(reversed(range(1000))))
    folders(root / "train", ENGLISH)
    (root / "train.txt").write_text("".join(f"train/{name}/{i}.png {999 - i}\n" for i, name in enumerate(ENGLISH)))
    assert outputs_of(labelled_in(root, "val", imagenet_weights(tmp_path))) == list(range(1000))


@pytest.mark.parametrize("ops", ["fused", "reference"])
def test_a_subset_is_scored_among_all_classes_or_its_own(tmp_path, capsys, ops):
    present, logits = [6, 11, 13, 15, 17, 22, 980], torch.zeros(1000)
    logits[100:103], logits[present] = 9, torch.tensor([1.0, 2, 3, 4, 5, 6, 7])
    root = val_folders(tmp_path / "data", {SYNSETS[index]: 1 + (index == 980) for index in present})
    (root / "val" / SYNSETS[100]).mkdir()  # without images, so not present
    weights, labels = saved(with_fixed_logits(logits), tmp_path / "weights.pt"), [*present, 980]
    settings = [*on(root / "val"), "data.image_size=24", "precision=fp32", f"ops={ops}"]
    for way, scored, hits, best in (
        ("all", list(range(1000)), (0, 3), SYNSETS[100:103]),
        ("present", present, (2, 6), SYNSETS[980:981]),
    ):
        result = evaluate(weights, tmp_path, *settings, f"eval.classes={way}")
        log_probabilities = (logits - logits[scored].logsumexp(0))[labels]
        assert (result["correct1"], result["correct5"]) == hits
        assert result["loss"] == pytest.approx(-log_probabilities.mean().item())
        counts = [result[key] for key in ("eval_classes", "num_classes", "present_classes", "scored_classes")]
        assert counts == [way, 1000, 7, len(scored)]
        images, classes = rows_of(tmp_path / "predictions.csv"), rows_of(tmp_path / "per_class.csv")
        assert [float(row["label_probability"]) for row in images] == pytest.approx(
            log_probabilities.exp().tolist(), 1e-4
        )
        assert all(row["prediction_1"] in best for row in images)
        assert {int(row["index"]): row["class"] for row in classes} == {index: SYNSETS[index] for index in present}
        assert tuple(sum(int(row[f"correct{k}"]) for row in classes) for k in "15") == hits
        assert_precision_and_f1(tmp_path)
        assert f"(eval.classes={way})" in capsys.readouterr().out.splitlines()[-1]


def test_one_class_is_not_scored_among_itself(tmp_path):
    weights = saved(random_state(classes=1000), tmp_path / "weights.pt")
    with pytest.raises(UserError, match="has one class"):
        evaluate(weights, tmp_path, *on(val_folders(tmp_path / "data", {SYNSETS[0]: 1})), "eval.classes=present")


@pytest.mark.parametrize(
    ("theirs", "classes", "rows"),
    [
        (None, sorted(ENGLISH), sorted(range(1000), key=ENGLISH.__getitem__)),
        (WORDNET, list(SYNSETS), list(range(1000))),
        (list(SYNSETS), SPELLINGS["numbers"], list(range(1000))),
        (None, OWN, None),
        (None, [str(number) for number in range(1, 1001)], None),
    ],
)
def test_fine_tuning_keeps_each_row_for_its_own_class(tmp_path, theirs, classes, rows):
    weights, model = imagenet_weights(tmp_path, theirs), build_model("resnet18", 1000)
    fresh = model.fc.weight.detach().clone()
    load_for_training(model, weights, classes)
    assert torch.equal(model.fc.weight, weights.state["fc.weight"][rows] if rows else fresh)
