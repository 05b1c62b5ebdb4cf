import errno
import io
import json
import shutil
import tarfile

import numpy as np
import pytest
from filelock import FileLock
from PIL import ExifTags, Image

from halfstep.data.errors import DataError
from halfstep.data.images.decode import decode
from halfstep.data.pack.pack import pack
from halfstep.data.pack.shrink import WORTHWHILE, shrink
from halfstep.data.readers import open_index
from halfstep.scripts.pack import main
from tests.support import layouts
from tests.support.layouts import DATA, EXPECTED, LAYOUTS, SYNSETS, contents, encode, tar, write

FOLDERS = layouts.class_folders(DATA)


@pytest.fixture
def packed(tmp_path):
    return tmp_path / "packed"


def reopen(folder, **options):
    return open_index(folder, cache=folder.parent / "cache", **options)


def shards_of(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.tar")}


def stop_after(images):
    def report(done, total):
        if done >= images:
            raise KeyboardInterrupt

    return report


@pytest.mark.parametrize("layout", [*LAYOUTS, layouts.parquet], ids=lambda layout: layout.__name__)
def test_packing_keeps_the_bytes_the_labels_and_the_order(layout, index_of, packed):
    source = index_of(layout(DATA), allow_parquet=True)
    pack(source, packed, shard_images=4)
    index = reopen(packed)
    assert (index.layout, index.classes) == ("packed shards", SYNSETS)
    assert {split: contents(index, split) for split in DATA} == EXPECTED
    assert (index.train.fingerprint, index.val.fingerprint) == (source.train.fingerprint, source.val.fingerprint)


def test_the_shards_are_plain_webdataset_with_the_classes_mixed(index_of, packed):
    pack(index_of(FOLDERS), packed, shard_images=5)
    with tarfile.open(packed / "train-00000.tar") as shard:
        names = shard.getnames()
        assert names[1::2] == [name.replace(".jpg", ".cls") for name in names[::2]]
        assert len({shard.extractfile(name).read() for name in names[1::2]}) > 1
    (packed / "halfstep.json").unlink()
    index = reopen(packed)
    assert index.layout == "WebDataset shards"
    assert {split: contents(index, split) for split in DATA} == EXPECTED


def test_an_interrupted_pack_resumes_in_parallel_to_the_same_bytes(index_of, packed, tmp_path, capsys):
    index = index_of(FOLDERS)
    pack(index, tmp_path / "in one go", shard_images=5)
    with pytest.raises(KeyboardInterrupt):
        pack(index, packed, shard_images=5, report=stop_after(10))
    with pytest.raises(DataError, match="only partly packed"):
        reopen(packed)
    with pytest.raises(DataError, match="packed without --max-short-side"):
        pack(index, packed, shard_images=5, max_short_side=20)
    (packed / "train-00001.tar").write_bytes(b"cut short")

    command = [str(tmp_path / "set"), str(packed), "--shard-images=5", "--workers=2"]
    assert main(command) == 0
    assert "(1 from before)" in capsys.readouterr().out
    assert shards_of(packed) == shards_of(tmp_path / "in one go")
    assert not (packed / ".packing").exists()
    assert main(command) == 0
    assert "packed already" in capsys.readouterr().out


def test_resuming_overwrites_the_draft_of_a_killed_pack(index_of, packed):
    write(packed, {".packing/train-00000.tar.partial": "cut short"})
    with pytest.raises(KeyboardInterrupt):
        pack(index_of(FOLDERS), packed, report=stop_after(15))
    assert not list(packed.rglob("*.partial"))


def test_a_folder_that_is_in_use_is_refused(index_of, packed, tmp_path):
    index = index_of(FOLDERS)
    with pytest.raises(DataError, match="not empty"):
        pack(index, tmp_path / "set")
    (packed / ".packing").mkdir(parents=True)
    with FileLock(packed / ".packing/lock"), pytest.raises(DataError, match="another halfstep pack"):
        pack(index, packed)
    pack(index, packed)
    with pytest.raises(DataError, match="from other images or labels"):
        pack(index_of({"train/new/1.jpg": ""}), packed)


def test_a_full_disk_is_explained_and_leaves_no_part_of_a_shard(index_of, packed, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    index = index_of(FOLDERS)
    monkeypatch.setattr(tarfile.TarFile, "addfile", full)
    with pytest.raises(DataError, match=r"No space left.*same command again"):
        pack(index, packed)
    assert not shards_of(packed)


def test_only_large_training_images_are_shrunk_and_damaged_ones_are_kept(index_of, packed):
    large, small = (encode(np.zeros((*size, 3), np.uint8), "PNG") for size in ((64, 97), (32, 200)))
    files = {"large.png": large, "small.png": small, "torn.jpg": "torn", "val.txt": "large.png a"}
    listed = "".join(f"{name} a\n" for name in ("large.png", "small.png", "torn.jpg", "gone.jpg"))
    outcome = pack(index_of(files | {"train.txt": listed}, need=()), packed, max_short_side=32)
    index = reopen(packed, need=())
    assert index.layout == "train: packed shards shrunk to 32 px; val: packed shards"
    shrunk, *kept = map(index.train.read, range(4))
    assert (decode(shrunk).shape, kept, index.val.read(0)) == ((32, 48, 3), [small, b"torn", b""], large)
    assert [fault.split("/")[-1].split(":")[0] for fault in outcome.damaged] == ["gone.jpg", "torn.jpg"]


def test_a_small_image_is_re_encoded_only_if_that_saves_bytes():
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    heavy, light = (encode(pixels, "JPEG", quality=quality) for quality in (100, 80))
    assert (decode(shrink(heavy, 384)).shape, shrink(light, 384)) == (pixels.shape, light)
    assert len(shrink(heavy, 384)) < 0.6 * len(heavy)


def test_restart_markers_do_not_decide_whether_a_small_image_is_re_encoded():
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    source = encode(pixels, "JPEG", quality=90)  # bytes after its end change only its length
    shrunk = shrink(source.ljust(2 * len(source)), 384, tiled=False)
    barely_worthwhile = source.ljust(int(len(shrunk) / WORTHWHILE) + 1)
    plain, tiled = (shrink(barely_worthwhile, 384, tiled=tiled) for tiled in (False, True))
    assert barely_worthwhile not in (plain, tiled)
    assert np.array_equal(decode(tiled), decode(plain))


def test_shrinking_is_antialiased():
    stripes = np.tile(np.array([0, 255], np.uint8), (96, 48))
    assert np.abs(decode(shrink(encode(stripes, "PNG"), 32))[:, 2:-2] - 127.5).max() < 4


@pytest.mark.parametrize(
    "kind", ["JPEG", "PNG", "WEBP", "TIFF", *["AVIF"] * (".avif" in Image.registered_extensions())]
)
@pytest.mark.parametrize("orient", [False, True])
def test_a_shrunk_image_is_turned_only_when_its_source_would_be(kind, orient):
    pixels, exif = np.zeros((64, 128, 3), np.uint8), Image.Exif()
    pixels[:32, :32], exif[ExifTags.Base.Orientation] = 255, 6
    source = encode(pixels, kind, exif=exif.tobytes())
    expected = decode(source, orient=orient)[::2, ::2].astype(int)
    assert np.abs(decode(shrink(source, 32), orient=orient) - expected).mean() < 3


def test_format_1_still_opens(packed):
    """Spelled out here, so that a change to both the writer and the reader cannot pass unseen."""
    shard, arrays = tar({"00000001.jpg": "second", "00000000.jpg": "first"}), io.BytesIO()
    names = {"names": np.frombuffer(b"b.jpga.jpg", np.uint8), "name_bounds": [0, 5, 10]}
    np.savez(arrays, **names, labels=[2, 0], shards=[0, 0], offsets=[1536, 512], lengths=[5, 6])
    shards = [{"name": "val-00000.tar", "images": 2, "bytes": len(shard)}]
    val = {"images": 2, "max_short_side": None, "index": "val-index.npz", "shards": shards}
    manifest = json.dumps({"format": 1, "classes": ["ant", "bee", "yak"], "splits": {"val": val}})
    write(packed, {"halfstep.json": manifest, "val-00000.tar": shard, "val-index.npz": arrays.getvalue()})
    index = reopen(packed, need=("val",), classes=["yak", "ant"])
    assert (index.val.labels.tolist(), index.val.read(0), index.val.read(1)) == ([0, 1], b"first", b"second")
    assert index.val.name(0).endswith("val-00000.tar:b.jpg")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"halfstep.json": '{"format": 3}'}, "format 3.*Upgrade"),
        ({"halfstep.json": '{"format": 1'}, "halfstep.json is damaged"),
        ({"train-index.npz": "PK"}, "train-index.npz is damaged"),
        ({"val-00000.tar": "short"}, "val-00000.tar has 5 bytes"),
    ],
)
def test_a_newer_or_damaged_pack_is_refused(change, message, index_of, packed):
    pack(index_of(FOLDERS), packed)
    with pytest.raises(DataError, match=message):
        reopen(write(packed, change))


def test_unlabelled_or_damaged_parquet_is_refused(index_of):
    unlabelled = layouts.parquet_file(DATA["val"], SYNSETS, [-1] * 10)
    for content, message in (
        (unlabelled, "train-0-0 has no label, only the mark '-1'"),
        (unlabelled[:500], "Get it again"),
    ):
        with pytest.raises(DataError, match=message):
            index_of({"train-0.parquet": content}, need=(), allow_parquet=True)


def test_parquet_splits_are_matched_by_their_own_class_names(index_of):
    files = layouts.parquet(DATA) | {
        "data/validation-00000-of-00001.parquet": layouts.parquet_file(DATA["val"], SYNSETS)
    }
    index = index_of(files, allow_parquet=True)
    assert [index.classes[label] for label in index.val.labels] == [synset for _, synset, _ in DATA["val"]]
    other = {"data/train-00001-of-00002.parquet": layouts.parquet_file(DATA["train"][8:], SYNSETS)}
    with pytest.raises(DataError, match="number their classes differently"):
        index_of(other, allow_parquet=True)


def test_a_partial_download_of_parquet_is_reported(index_of):
    files = {"train-00000-of-00294-1359597a.parquet": layouts.parquet_file(DATA["train"], SYNSETS)}
    assert index_of(files, need=(), allow_parquet=True).layout == "Hugging Face parquet (1 of 294 files)"


def test_an_image_that_was_replaced_is_not_left_stale(index_of, packed):
    with pytest.raises(KeyboardInterrupt):
        pack(index_of(FOLDERS), packed, shard_images=5, report=stop_after(15))
    image = next(iter(FOLDERS))
    index = index_of({image: "mended"})
    assert pack(index, packed, shard_images=5).written == 3  # its own shard, and validation's two
    assert contents(reopen(packed), "train") == contents(index, "train")
    with pytest.raises(DataError, match="from other images or labels"):
        pack(index_of({image: "mended again"}), packed, shard_images=5)


def test_a_pack_that_has_lost_a_shard_is_not_reported_complete(index_of, packed):
    pack(index := index_of(FOLDERS), packed)
    (packed / "val-00000.tar").unlink()
    with pytest.raises(DataError, match=r"val-00000\.tar is missing"):
        pack(index, packed)


def test_an_archive_that_was_deleted_is_not_packed_as_empty_images(index_of, packed):
    index = index_of(layouts.webdataset(DATA))
    index.val.path(0).unlink()
    with pytest.raises(DataError, match=r"cannot read \S+validation-00\.tar"):
        pack(index, packed)


@pytest.mark.parametrize(
    "files",
    [layouts.in_folders(DATA["train"], "."), {"0.tar": layouts.webdataset(DATA)["set-train-00.tar"]}],
    ids=["folders", "shards"],
)
def test_a_pack_inside_its_source_is_not_indexed_as_the_source(files, index_of, tmp_path):
    before = index_of(files, need=())
    pack(before, tmp_path / "set/shards")
    after = index_of({}, need=())
    assert (after.layout, after.train.fingerprint) == (before.layout, before.train.fingerprint)


def test_an_image_too_long_for_jpeg_keeps_its_bytes():
    strip = encode(np.zeros((1, 70_000), np.uint8), "PNG")
    assert shrink(strip, 384) == strip


def listed(files):
    """The same images under images/, with a list for each split."""
    rows = {split: [name for name in files if name.startswith(split)] for split in ("train", "val")}
    lists = {f"{split}.txt": "".join(f"images/{n} {n.split('/')[1]}\n" for n in rows[split]) for split in rows}
    return {f"images/{name}": content for name, content in files.items()} | lists


@pytest.mark.parametrize(
    ("part", "layout", "raw"),
    [
        ("the root", "folders", False),
        ("what the root holds", "lists", True),
        ("a class", "folders", True),
        ("a class", "lists", False),
        ("one image", "folders", False),
        ("one image", "lists", True),
    ],
)
def test_a_source_that_vanishes_stops_the_pack_until_it_is_back(part, layout, raw, index_of, packed, tmp_path):
    index, root = index_of(listed(FOLDERS) if layout == "lists" else FOLDERS), tmp_path / "set"
    pack(index, tmp_path / "in one go", shard_images=5, raw=raw)
    image = index.val.path(0)
    gone = {"the root": [root], "what the root holds": [*root.iterdir()], "a class": [image.parent]}.get(part, [image])

    def vanish(done, total):
        for path in gone if done == 5 else ():
            path.rename(tmp_path / f"away-{path.name}")

    with pytest.raises(DataError, match=r"cannot read \S+: it has gone since the pack began"):
        pack(index, packed, shard_images=5, raw=raw, report=vanish)
    command = [str(root), str(packed), "--shard-images=5", "--workers=1", *(["--raw"] if raw else [])]
    with pytest.raises(DataError):  # nor does repeating it while they are away accept the loss
        main(command)
    with pytest.raises(DataError, match="only partly packed"):
        reopen(packed)
    for path in gone:
        (tmp_path / f"away-{path.name}").rename(path)
    assert main(command) == 0
    assert shards_of(packed) == shards_of(tmp_path / "in one go")


@pytest.mark.parametrize(("folder", "message"), [("images", "15 of 15 images"), (f"images/val/{SYNSETS[0]}", "class")])
def test_a_list_whose_images_are_not_there_is_not_packed(folder, message, index_of, packed, tmp_path):
    index = index_of(listed(FOLDERS))
    shutil.rmtree(tmp_path / "set" / folder)
    with pytest.raises(DataError, match=f"{message} .*, such as"):
        pack(index, packed)
    assert not packed.exists()


def test_a_parquet_file_that_vanishes_is_named(index_of, packed):
    index = index_of(layouts.parquet(DATA), allow_parquet=True)
    index.val.path(0).unlink()
    with pytest.raises(DataError, match=r"cannot read \S+validation\S+parquet"):
        pack(index, packed)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "names",
    [["classes.txt"], ["halfstep.json"], [".packing/notes"], [".packing/job.json"], [".packing/lock", "classes.txt"]],
    ids=str,
)
def test_a_folder_of_the_users_is_refused_and_keeps_its_files(names, index_of, packed):
    files = dict.fromkeys(names, b"mine")
    with pytest.raises(DataError):
        pack(index_of(FOLDERS), write(packed, files))
    assert files.items() <= files_in(packed).items()


@pytest.mark.parametrize("name", ["classes.txt", "val-index.npz", "val-00000.tar"])
def test_files_that_the_user_adds_to_an_unfinished_pack_survive(name, index_of, packed):
    index, files = index_of(FOLDERS), dict.fromkeys([name, "notes.txt", ".packing/notes.json"], b"mine")
    with pytest.raises(KeyboardInterrupt):
        pack(index, packed, report=stop_after(15))
    with pytest.raises(DataError, match=f"{name} is not this pack's"):
        pack(index, write(packed, files))
    assert files.items() <= files_in(packed).items()
    (packed / name).unlink()
    assert pack(index, packed)
    assert pack(index, packed) is None
    assert (files_in(packed / ".packing"), (packed / "notes.txt").read_bytes()) == ({"notes.json": b"mine"}, b"mine")
    assert contents(reopen(packed), "val") == EXPECTED["val"]


def test_a_shard_that_a_kill_left_without_its_receipt_is_written_again(index_of, packed):
    with pytest.raises(KeyboardInterrupt):
        pack(index := index_of(FOLDERS), packed, report=stop_after(15))
    (packed / ".packing/train-00000.json").unlink()
    assert pack(index, packed).written == 2
