import dataclasses
import io
import os

import numpy as np
import pytest
import torch
from PIL import Image

from halfstep.data.errors import DataError
from halfstep.data.images.decode import BadImage, decode
from halfstep.data.images.value_range import find_range
from halfstep.data.pack.pack import pack
from halfstep.data.pack.shrink import to_8_bits
from halfstep.data.readers import open_index
from halfstep.data.sampler import Request
from halfstep.engine.config.cli import load_config
from halfstep.engine.loading.datasets import open_dataset, value_range_of, with_transforms
from halfstep.scripts import check_data
from halfstep.scripts import pack as pack_command
from tests.support import layouts
from tests.support.deep import BITS, GREY, MAX, MIN, PHOTOMETRIC, SMAX, SMIN, colour_tiff, pgm, png, tiff, twins
from tests.support.layouts import encode, write

TWELVE = GREY * 16 + 7
PLAIN, DEEP = twins()


def grey_of(encoded, **options):
    pixels = decode(encoded, **options)
    assert (pixels == pixels[..., :1]).all()
    return pixels[..., 0]


@pytest.fixture
def range_of(index_of, tmp_path):
    def range_of(train, val=(), **options):
        files = {f"train/a/{number}.tif": image for number, image in enumerate(train)}
        index = index_of(files | {f"val/a/{number}.tif": image for number, image in enumerate(val)}, need=())
        return find_range(index.train, index.val, tmp_path / "cache", **options)

    return range_of


def packed_12_bits(values):
    return bytes.fromhex("".join(f"{value:03x}" for value in values.flat))


STATED = {
    "16 bits": tiff(GREY * 257, "<u2"),
    "MaxSampleValue": tiff(TWELVE, ">u2", {MAX: 4095}),
    "MinSampleValue": tiff(TWELVE + 1000, "<u2", {MIN: 1000, MAX: 5095}),
    "8 bits in 32": tiff(GREY, "<i4", {MAX: 255}),
    "BitsPerSample": tiff(TWELVE, "<u2", {BITS: 12}, data=packed_12_bits(TWELVE)),
    "signed": tiff(GREY * 257 - 32768, "<i2"),
    "signed bytes": tiff(GREY - 128, "<i1"),
    "signed with a range": tiff(TWELVE - 1024, "<i2", {SMIN: -1024, SMAX: 3071}),
    "all of 32 bits": tiff(GREY * 0x01010101, "<u4", {SMIN: 0, SMAX: 2**32 - 1}),
    "floats": tiff(GREY / 255, "<f4"),
    "floats with a range": tiff(GREY / 255 * 7 - 2, "<f4", {SMIN: -2, SMAX: 5}),
    "white is zero": tiff(65535 - GREY * 257, "<u2", {PHOTOMETRIC: 0}),
    "an empty range": tiff(GREY * 257, "<u2", {MIN: 0, MAX: 0}),
    "a range of NaN": tiff(GREY / 255, "<f4", {SMAX: np.nan}),
    "a maximum that the pixels belie": tiff(GREY * 257, "<u2", {MAX: 255}),
    "sBIT, scaled": png(TWELVE << 4 | TWELVE >> 8, 12),
    "sBIT, in the low bits": png(TWELVE, 12),
    "maxval": pgm(TWELVE, 4095),
}


@pytest.mark.parametrize("name", STATED)
def test_a_stated_range_gives_the_picture(name, range_of):
    assert np.array_equal(grey_of(STATED[name]), GREY)
    assert np.array_equal(grey_of(STATED[name], value_range=range_of([STATED[name]])), GREY)


@pytest.mark.parametrize("kind", ["u2", "i2", "u4", "i4", "f4", "f8"])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("deflate", [False, True])
def test_a_given_range_holds_for_every_type(kind, order, deflate):
    black = 300 if kind[0] == "u" else -100
    encoded = tiff(GREY + black, order + kind, {SMIN: 0, SMAX: 9999}, deflate=deflate)
    assert np.array_equal(grey_of(encoded, value_range=(black, black + 255)), GREY)
    assert np.array_equal(grey_of(encoded, value_range=(black + 100, black + 101)), 255 * (GREY > 100))


def test_a_given_range_is_in_the_files_own_values_and_spares_ordinary_images():
    for encoded in (pgm(GREY + 300, 1000), png(GREY + 300)):
        assert np.array_equal(grey_of(encoded, value_range=(300, 555)), GREY)
    assert np.array_equal(grey_of(encode(GREY.astype(np.uint8), "PNG"), value_range=(0, 4095)), GREY)


@pytest.mark.parametrize("maxval", [256, 1000, 4095, 65535])
def test_every_value_of_a_pgm_keeps_the_top_8_bits_of_pillows(maxval):
    encoded = pgm(np.arange(maxval + 1)[None], maxval)
    assert np.array_equal(grey_of(encoded), np.array(Image.open(io.BytesIO(encoded))) >> 8)


def test_a_dark_image_is_not_stretched():
    assert grey_of(tiff(GREY / 2550, "<f4")).max() == 26
    assert grey_of(tiff(GREY, "<u2", {MAX: 4095})).max() == 15
    assert grey_of(png(GREY << 4, 12)).max() == 15


def test_one_float_does_not_change_the_others():
    values = np.array([[0.2, 1.01, 900, np.inf, -np.inf, np.nan]])
    assert grey_of(tiff(values, "<f4")).tolist() == [[51, 255, 255, 255, 0, 0]]


def test_a_type_that_cannot_be_read_is_named():
    with pytest.raises(BadImage, match="sample type"):
        decode(tiff(GREY, "<f2"))


COLOUR = np.stack([GREY, GREY.T, 255 - GREY], axis=2)
DEEP_COLOUR, OPAQUE = COLOUR * 16 + 7, np.full((16, 16, 1), 65535)
COLOURS = {
    "PNG": png(DEEP_COLOUR),
    "PNG with alpha": png(np.dstack([DEEP_COLOUR, OPAQUE])),
    "PNG with 12 bits of alpha": png(np.dstack([DEEP_COLOUR, OPAQUE >> 4])),
    "PPM": b"P6 16 16 65535\n" + DEEP_COLOUR.astype(">u2").tobytes(),
    "plain PPM": b"P3 16 16 65535\n" + " ".join(map(str, DEEP_COLOUR.flat)).encode() + b"\n",
    "PPM with a maxval": b"P6 16 16 4095\n" + (COLOUR * 4095 // 255).astype(">u2").tobytes(),
    **{f"TIFF {order} {z}": colour_tiff(DEEP_COLOUR, order, deflate=z) for order in "<>" for z in (False, True)},
    **{f"planar TIFF {order}": colour_tiff(DEEP_COLOUR, order, planar=True) for order in "<>"},
}


@pytest.mark.parametrize("name", COLOURS)
def test_12_bit_colour_gives_the_picture(name, range_of):
    value_range = range_of([COLOURS[name]])
    assert np.array_equal(decode(COLOURS[name], value_range=value_range), COLOUR)
    assert np.array_equal(decode(to_8_bits(COLOURS[name], (0, 4095))), COLOUR)


def test_deep_grey_with_alpha_is_composited_on_white(range_of):
    encoded = png(np.dstack([TWELVE, 65535 * (GREY % 2)]))
    assert np.array_equal(grey_of(encoded, value_range=range_of([encoded])), np.where(GREY % 2, GREY, 255))


def test_colour_whose_low_bytes_cannot_be_read_is_refused_only_if_it_needs_them(range_of):
    whole, dark = (colour_tiff(values, "<", planar=True, deflate=True) for values in (COLOUR * 257, DEEP_COLOUR))
    assert np.array_equal(decode(whole, value_range=range_of([whole])), COLOUR)
    with pytest.raises(BadImage, match="compressed planar TIFF"):
        decode(dark, value_range=range_of([dark]))


@pytest.mark.parametrize(
    ("images", "found"),
    [
        ([tiff(TWELVE, "<u2")], (0, 4095)),
        ([png(GREY * 64)], (0, 16383)),
        ([png(np.append(np.tile(TWELVE, 9), 65535)[None])], (0, 4095)),  # a hot pixel
        ([tiff(GREY, "<i4")], (0, 255)),
        ([tiff(GREY * 4096, "<u4")], (0, 2**20 - 1)),
        ([tiff(GREY * 8 - 1000, "<i2")], (-1000, 1040)),
        ([png(GREY + 30000)], (30000, 30255)),
        ([tiff(GREY, "<f4")], (0, 255)),
        ([tiff(GREY / 127.5 - 1, "<f4")], (-1, 1)),
        ([tiff(GREY * n, "<u2", {MIN: 0, MAX: 255 * n}) for n in (3, 9)], (0, 4095)),  # each states its own extremes
        ([png(GREY), *[png(GREY * 257)] * 3], (0, 65535)),  # a dark image among bright ones
        ([*[encode(GREY.astype(np.uint8), "PNG")] * 300, png(TWELVE), encode(GREY.astype(np.uint8), "PNG")], (0, 4095)),
        ([png(GREY * 257), tiff(GREY / 255, "<f4")], None),
        ([encode(GREY.astype(np.uint8), "PNG")], None),
    ],
    ids=range(14),
)
def test_the_datasets_range_is_found(range_of, images, found):
    assert range_of(images) == found


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ([png(TWELVE)] * 5 + [png(GREY * 257)], []),
        ([png(TWELVE)] * 5 + [tiff(GREY / 255, "<f4")], []),
        ([png(GREY * 257)], [png(TWELVE)]),
        ([png(TWELVE)], [png(GREY * 257)]),
        ([png(GREY * 0)], []),
    ],
    ids=range(5),
)
def test_images_that_no_one_range_shows_are_refused(range_of, train, val):
    with pytest.raises(DataError, match=r"(?s)deep images such as .*data.value_range=\[BLACK,WHITE\]"):
        range_of(train, val)


@pytest.mark.parametrize(
    ("image", "found"), [(png(GREY * 4), (0, 4095)), (tiff(GREY / 255, "<f4"), (0, 1))], ids=[0, 1]
)
def test_the_weights_range_stays_if_it_shows_the_images(range_of, image, found):
    assert range_of([image], preferred=(0, 4095)) == found


def test_the_sample_reads_parquet_and_passes_over_what_is_not_a_file(index_of, tmp_path):
    rows = [(f"{name}.png", synset, png(TWELVE)) for name, synset, _ in layouts.DATA["train"]]
    index = index_of({"train-0.parquet": layouts.parquet_file(rows, layouts.SYNSETS)}, need=(), allow_parquet=True)
    assert find_range(index.train, None, tmp_path / "cache") == (0, 4095)
    split = open_index(write(tmp_path / "deep", DEEP), cache=tmp_path / "cache").train
    for sample in (0, 1):
        split.path(sample).unlink()
    os.mkfifo(split.path(0))
    assert find_range(split, None, tmp_path / "cache") == (0, 4095)


def opened(root, *settings):
    config = load_config(["data=folder", f"data.root='{root}'", "data.image_size=24", *settings])
    dataset = open_dataset(config.data, config.augment, pinned=False)
    found = value_range_of(dataset, dataset.value_range, is_given=bool(dataset.value_range))
    data = dataclasses.replace(config.data, value_range=found)
    return with_transforms(dataset, data, config.augment), data


def batches_of(dataset):
    requests = (dataset.train, Request([0, 7, 7], [1, 2, 3])), (dataset.val, Request([0, 5], []))
    return [source.load(request).batch for source, request in requests]


@pytest.mark.parametrize("settings", [[], ["data.value_range=[0,4095]"]], ids=str)
def test_training_and_validation_get_the_batches_of_the_8_bit_twin(tmp_path, settings):
    (plain, _), (deep, _) = opened(write(tmp_path / "plain", PLAIN)), opened(write(tmp_path / "deep", DEEP), *settings)
    torch.testing.assert_close(batches_of(deep), batches_of(plain), rtol=0, atol=0)


@pytest.mark.parametrize("options", [["--value-range", "0", "4095"], ["--raw"], ["--max-short-side=20"]], ids=str)
def test_a_pack_stores_the_range_and_a_run_follows_it(options, tmp_path, capsys):
    for name, files in (("plain", PLAIN), ("deep", DEEP)):
        pack_command.main([str(write(tmp_path / name, files)), f"{tmp_path}/{name}-pack", "--workers=1", *options])
    assert capsys.readouterr().err == ""
    (plain, _), (deep, settings) = opened(tmp_path / "plain-pack"), opened(tmp_path / "deep-pack")
    torch.testing.assert_close(batches_of(deep), batches_of(plain), rtol=0, atol=0)
    assert settings.value_range == [0, 4095]

    pack(open_index(tmp_path / "deep-pack", cache=tmp_path / "cache"), tmp_path / "copy")
    with pytest.raises(DataError, match="packed with --value-range 0 4095"):
        opened(tmp_path / "copy", "data.value_range=[0,1023]")
    with pytest.raises(DataError, match="packed with --value-range 0 4095"):
        pack_command.main([str(tmp_path / "deep"), str(tmp_path / "deep-pack"), *options, "--value-range", "0", "9"])


@pytest.mark.parametrize("settings", [["data.value_range=[0,4095]"], ["data.holdout=0.25"]], ids=str)
def test_a_released_pack_of_blank_images_is_refused(tmp_path, settings):
    pack(open_index(write(tmp_path / "deep", DEEP), cache=tmp_path / "cache"), tmp_path / "pack", raw=True)
    with pytest.raises(DataError, match="Pack the original images again"):
        opened(layouts.without_sources(tmp_path / "pack"), *settings)


def test_a_converted_image_keeps_its_orientation():
    exif = Image.Exif()
    exif[274] = 6
    converted = to_8_bits(encode(TWELVE.astype(np.uint16), "PNG", exif=exif), (0, 4095))
    assert np.array_equal(grey_of(converted), GREY)
    assert np.array_equal(grey_of(converted, orient=True), np.rot90(GREY, -1))


def test_check_data_names_flat_images_under_the_range_that_a_run_would_use(tmp_path, capsys):
    blank = np.full((30, 30, 3), (200, 10, 90), np.uint8)
    blank[0, 0] = 0
    root = write(tmp_path / "set", DEEP | {"val/dark/blank.png": encode(blank, "PNG")})
    assert check_data.main([str(root), "--workers=1", "--value-range", "0", "65535"]) == 0
    printed = capsys.readouterr().out
    assert "train/dark/0.tif: it decodes to almost one value, 0 to 7 of 255" in printed
    assert printed.endswith("19 images in 2 classes, 19 flat, 0 bad\n")

    assert check_data.main([str(root), "--workers=1"]) == 0
    *_, values, flat, total = capsys.readouterr().out.splitlines()
    assert values == "values: deep images run from 0 for black to 4095 for white"
    assert (flat.split(": ")[:2], total) == (
        ["flat", f"{root}/val/dark/blank.png"],
        "19 images in 2 classes, 1 flat, 0 bad",
    )


@pytest.mark.parametrize("ends", [["5", "5"], ["9", "-1"], ["0", "inf"], ["nan", "1"]], ids=str)
def test_an_impossible_range_is_refused(ends, capsys):
    with pytest.raises(SystemExit):
        check_data.main([".", "--value-range", *ends])
    assert "black and then a greater white" in capsys.readouterr().err
