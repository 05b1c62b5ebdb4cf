import io
import struct
import zlib

import numpy as np
import pytest
import simplejpeg
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from halfstep.data.images import decode as decoding
from halfstep.data.images.decode import BadImage, Picture, decode
from halfstep.data.images.jpeg import Jpeg
from halfstep.data.pack.shrink import shrink

ORANGE = (240, 130, 20)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def texture(width=90, height=130):
    coarse = np.random.default_rng(0).integers(256, size=(height // 5, width // 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def flat(mode, colour):
    return Image.new(mode, (20, 10), colour)


@pytest.mark.parametrize(
    ("encoded", "colour"),
    [
        (saved(flat("RGB", ORANGE), "JPEG", progressive=True), ORANGE),
        (saved(flat("RGB", ORANGE), "JPEG") + b"trailer", ORANGE),
        (saved(flat("RGB", ORANGE), "JPEG", keep_rgb=True), ORANGE),
        (saved(flat("L", 77), "JPEG"), (77, 77, 77)),
        (saved(flat("RGB", ORANGE).convert("CMYK"), "JPEG"), ORANGE),
        (saved(flat("RGB", ORANGE).quantize(), "PNG"), ORANGE),
        (saved(flat("RGB", ORANGE).quantize(), "GIF"), ORANGE),
        (saved(flat("RGB", ORANGE), "WEBP", lossless=True), ORANGE),
        (saved(flat("RGBA", (*ORANGE, 255)), "PNG"), ORANGE),
        (saved(flat("RGBA", (*ORANGE, 0)), "PNG"), (255, 255, 255)),
        (saved(flat("LA", (0, 128)), "PNG"), (127, 127, 127)),
        (saved(flat("1", 1), "BMP"), (255, 255, 255)),
        (saved(flat("I;16", 32768), "PNG"), (128, 128, 128)),
        (saved(flat("I;16", 32768), "TIFF"), (128, 128, 128)),
        (saved(flat("F", 0.5), "TIFF"), (128, 128, 128)),
    ],
    ids=lambda value: str(value) if isinstance(value, tuple) else "",
)
def test_each_kind_gives_its_colour(encoded, colour):
    pixels = decode(encoded)
    assert (pixels.shape, pixels.dtype) == ((10, 20, 3), np.uint8)
    assert np.abs(pixels - np.array(colour)).max() <= (2 if encoded[0] == 0xFF else 0)


@given(
    edges=st.tuples(st.integers(0, 89), st.integers(0, 129), st.integers(1, 90), st.integers(1, 130)),
    options=st.fixed_dictionaries(
        {"subsampling": st.integers(0, 2), "progressive": st.booleans(), "restart_marker_rows": st.integers(0, 1)}
    ),
)
def test_a_partly_decoded_crop_equals_pillows(edges, options):
    left, top, width, height = edges
    box, encoded = (left, top, min(90, left + width), min(130, top + height)), saved(texture(), "JPEG", **options)
    assert np.array_equal(Jpeg.recognise(encoded).crop(box), Image.open(io.BytesIO(encoded)).crop(box))


@given(
    size=st.tuples(st.integers(1, 150), st.integers(1, 150)),
    edges=st.tuples(*[st.integers(0, 149)] * 4),
    target=st.sampled_from([None, 2, 8]),
    subsampling=st.sampled_from(["4:2:0"] * 3 + ["4:2:2", "4:4:4"]),
)
@example(size=(34, 35), edges=(33, 33, 0, 0), target=None, subsampling="4:2:0")  # within the last, narrow tile
@example(size=(64, 64), edges=(16, 16, 15, 15), target=None, subsampling="4:2:0")  # exactly one tile
def test_restart_markers_change_no_pixel_of_any_crop(size, edges, target, subsampling):
    (width, height), noise = size, np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    left, top = edges[0] % width, edges[1] % height
    box = left, top, min(width, left + 1 + edges[2]), min(height, top + 1 + edges[3])
    plain, tiled = (
        Jpeg.recognise(saved(Image.fromarray(noise), "JPEG", subsampling=subsampling, restart_marker_blocks=blocks))
        for blocks in (0, 1)
    )
    assert np.array_equal(tiled.crop(box, target), plain.crop(box, target))


def test_of_a_shrunk_image_only_the_tiles_under_a_crop_are_decoded(monkeypatch):
    encoded, box, shapes = shrink(saved(texture(320, 400), "PNG"), 160), (40, 70, 90, 110), []
    expected, real = decode(encoded)[70:110, 40:90], simplejpeg.decode_jpeg

    def strictly(encoded, strict):
        shapes.append(real(encoded, strict=True).shape)
        return real(encoded)

    monkeypatch.setattr(simplejpeg, "decode_jpeg", strictly)
    assert np.array_equal(Picture(encoded).crop(box), expected)
    assert shapes == [(48, 64, 3)]


def test_a_tiled_image_that_has_lost_a_marker_gives_the_crops_of_its_whole():
    damaged = shrink(saved(texture(320, 400), "PNG"), 160).replace(b"\xff\xd3", b"", 1)
    assert np.array_equal(Picture(damaged).crop((40, 70, 90, 110)), decode(damaged)[70:110, 40:90])


@pytest.mark.parametrize(("target", "side"), [(200, 400), (100, 200), (40, 100), (10, 50)])
def test_a_far_too_large_crop_is_decoded_smaller(target, side):
    image, box = texture(100, 100).resize((801, 803)), (80, 160, 480, 560)
    pixels = Picture(saved(image, "JPEG", quality=95, subsampling=0)).crop(box, target)
    assert abs(pixels.shape[0] - side) <= 1
    expected = image.crop(box).resize(pixels.shape[1::-1], Image.Resampling.BOX)
    assert np.abs(pixels - np.array(expected, int)).mean() < 3


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_followed_only_when_asked(kind, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    encoded = saved(texture(), kind, exif=exif)
    stored = Image.open(io.BytesIO(encoded))
    assert np.array_equal(decode(encoded), stored)
    assert np.array_equal(decode(encoded, orient=True), ImageOps.exif_transpose(stored))


@pytest.mark.parametrize(("mode", "colour"), [("RGB", ORANGE), ("RGBA", (*ORANGE, 9)), ("I;16", 32768)])
def test_orientation_is_followed_beside_a_broken_tag(mode, colour):
    turn, text_for_a_number = struct.pack(">HHIHH", 274, 3, 1, 6, 0), struct.pack(">HHI4s", 282, 2, 4, b"abc")
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + turn + text_for_a_number + bytes(4)
    assert decode(saved(flat(mode, colour), "PNG", exif=exif), orient=True).shape == (20, 10, 3)


def png_chunk(name, body, crc=None):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", crc or zlib.crc32(name + body))


@pytest.mark.parametrize(
    "fault",
    [
        b"\xff\xe1\x00\x12Exif\0\0II*\0\xff\xff\xff\x7f\0\0",
        b"\xff\xe1\x00\x0cExif\0\0junk",
        b"\xff\xe0\x00\x06JFIF",
        b"\xff\xe2\x00\x0eICC_PROFILE\0",
        png_chunk(b"tEXt", b"a\0b", crc=1),
        png_chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(10**7))),
        png_chunk(b"eXIf", b"junk"),
    ],
    ids=range(7),
)
def test_broken_metadata_never_rejects_good_pixels(fault):
    clean, at = (saved(texture(), "JPEG"), 2) if fault[0] == 0xFF else (saved(texture(), "PNG"), 33)
    for trailer in (b"", b"\0"):  # a trailer sends a JPEG to Pillow
        assert np.array_equal(decode(clean[:at] + fault + clean[at:] + trailer, orient=True), decode(clean))


@pytest.mark.parametrize("kind", ["WEBP", *["AVIF"] * (".avif" in Image.registered_extensions())])
def test_broken_exif_never_rejects_good_pixels_in_the_newer_formats(kind):
    exif = Image.Exif()
    exif[270] = "a description"
    clean = saved(texture(), kind, exif=exif.tobytes())
    assert b"MM\0*" in clean
    assert np.array_equal(decode(clean.replace(b"MM\0*", b"junk"), orient=True), decode(clean))


@pytest.mark.parametrize(
    ("encoded", "reason"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "no image"),
        (saved(texture(), "JPEG")[:1500], "truncated"),
        (saved(texture(), "PNG")[:1500], "truncated"),
        (b"\xff\xd8\xff\xd9", "header is damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "no image"),
    ],
    ids=range(6),
)
def test_a_damaged_file_says_what_is_wrong(encoded, reason):
    with pytest.raises(BadImage, match=reason):
        decode(encoded)


@given(kind=st.sampled_from(["JPEG", "PNG", "WEBP"]), changes=st.dictionaries(st.integers(0, 700), st.integers(0, 255)))
def test_mangled_bytes_give_pixels_or_a_reason(kind, changes):
    encoded = bytearray(saved(texture(), kind))
    for at, value in changes.items():
        encoded[at] = value
    try:
        picture = Picture(bytes(encoded), orient=True)
        shape = picture.crop((0, 0, picture.width, picture.height)).shape
    except BadImage:
        return
    assert shape == (picture.height, picture.width, 3)


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_a_huge_image_is_refused_before_it_is_decoded(side, monkeypatch):
    png, jpeg = saved(texture(), "PNG"), bytearray(saved(texture(), "JPEG"))
    png = png[:8] + png_chunk(b"IHDR", struct.pack(">II", side, side) + png[24:29]) + png[33:]
    struct.pack_into(">HH", jpeg, Jpeg.recognise(bytes(jpeg)).height_at, side, side)
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", None)
    for encoded in (png, bytes(jpeg)):
        with pytest.raises(BadImage, match=f"limit of {decoding.MAX_PIXELS:,} pixels"):
            Picture(encoded)


def test_unusual_files_from_other_projects(test_data):
    odd = test_data / "odd"
    files = {path.name: path.read_bytes() for path in odd.glob("*/*.*")}
    with pytest.raises(BadImage, match="12 bits"):
        decode(files.pop("testorig12.jpg"))
    pixels = {name: decode(encoded, orient=True).astype(int) for name, encoded in files.items()}
    assert len(pixels) > 80

    def distance(first, second):
        return np.abs(pixels[first] - pixels[second]).mean()

    assert distance("pil_sample_cmyk.jpg", "pil_sample_rgb.jpg") < 8
    assert distance("testimgari.jpg", "testimgint.jpg") == 0
    assert max(distance(name, "hopper.jpg") for name in pixels if "orientation" in name) < 8
    assert max(distance(name, name.replace("basi", "basn")) for name in pixels if name.startswith("basi")) == 0
    assert np.array_equal(pixels["basn0g16.png"][..., 0], np.array(Image.open(odd / "pngsuite/basn0g16.png")) // 256)
    assert pixels["tbwn0g16.png"][0, 0].tolist() == pixels["tbrn2c08.png"][0, 0].tolist() == [255] * 3
