"""Deep images, written byte by byte: Pillow cannot write most of them."""

import struct
import zlib

import numpy as np

GREY = np.arange(256).reshape(16, 16)
MIN, MAX, SMIN, SMAX, PHOTOMETRIC, BITS = 280, 281, 340, 341, 262, 258


def tiff(values, dtype, tags=None, *, deflate=False, data=None):
    """`dtype` begins with its byte order. Tags hold one number each: a short, or for SMIN and SMAX a double."""
    order, values = dtype[0], np.asarray(values).astype(dtype)
    data = data or values.tobytes()
    data = zlib.compress(data) if deflate else data
    height, width = values.shape
    entries = {256: width, 257: height, BITS: 8 * values.itemsize, 259: 8 if deflate else 1, PHOTOMETRIC: 1, 273: 24}
    entries |= {277: 1, 278: height, 279: len(data), 339: "uif".index(values.dtype.kind) + 1} | (tags or {})
    doubles = struct.pack(f"{order}2d", entries.get(SMIN, 0), entries.get(SMAX, 0))
    fields = b"".join(
        struct.pack(f"{order}HHII", tag, 12, 1, 8 + 8 * (tag - SMIN))
        if tag in (SMIN, SMAX)
        else struct.pack(f"{order}HHIH2x", tag, 3, 1, value)
        for tag, value in sorted(entries.items())
    )
    data += bytes(len(data) % 2)
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 24 + len(data))
    return head + doubles + data + struct.pack(f"{order}H", len(entries)) + fields + bytes(4)


def colour_tiff(values, order, *, planar=False, deflate=False):
    """RGB of 16 bits, in one strip or in one for each channel."""
    planes = np.moveaxis(values, 2, 0) if planar else [values]
    strips = [plane.astype(f"{order}u2").tobytes() for plane in planes]
    strips = [zlib.compress(strip) for strip in strips] if deflate else strips
    lengths = [len(strip) for strip in strips]
    offsets = np.cumsum([32, *lengths[:-1]]).tolist()
    entries = {256: values.shape[1], 257: len(values), BITS: 16, 259: 8 if deflate else 1, PHOTOMETRIC: 2}
    entries |= {273: 8 if planar else 32, 277: 3, 278: len(values), 279: 20 if planar else lengths[0], 284: 1 + planar}
    fields = b"".join(
        struct.pack(f"{order}HHII", tag, 4, len(strips) if tag in (273, 279) else 1, value)
        for tag, value in entries.items()
    )
    data = struct.pack(f"{order}6I", *(offsets * 3)[:3], *(lengths * 3)[:3]) + b"".join(strips)
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return head + data + struct.pack(f"{order}H", len(entries)) + fields + bytes(4)


def png(values, significant_bits=None):
    height, width, channels = np.atleast_3d(values).shape
    chunks = {
        b"IHDR": struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels]),
        **({b"sBIT": bytes([significant_bits])} if significant_bits else {}),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        for name, body in chunks.items()
    )


def pgm(values, maxval):
    return b"P5\n# 7 8 9\n%d %d\n%d\n" % (*values.shape[::-1], maxval) + values.astype(">u2").tobytes()


def twins(train=6, val=3):
    """One dataset as 8-bit PGMs, and as 12 bits in 16-bit TIFFs that do not say so."""
    rng, plain, deep = np.random.default_rng(0), {}, {}
    for split, count in (("train", train), ("val", val)):
        for name, darkest in (("dark", 0), ("light", 128)):
            for number in range(count):
                grey = rng.integers(darkest, darkest + 128, (30, 36), dtype=np.uint8)
                plain[f"{split}/{name}/{number}.pgm"] = b"P5 36 30 255\n" + grey.tobytes()
                deep[f"{split}/{name}/{number}.tif"] = tiff(grey.astype(int) * 16 + 9, "<u2")
    return plain, deep
