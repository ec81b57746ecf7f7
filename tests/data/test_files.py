"""Images, masks and class files as users really have them."""

import io
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import gkd_offline as gkd
from gkd_offline.data.augment import apply_colour, colour_jitter, random_crop
from gkd_offline.data.checks import size_problem
from gkd_offline.data.class_files import read_class_file
from gkd_offline.data.datasets import open_datasets
from gkd_offline.data.images import read_image, read_size, to_rgb
from gkd_offline.data.listing import Pair
from gkd_offline.data.unlabelled import find_images
from tests.helpers import noise, save_image, shared
from tests.layouts import SIZE, halves, palette_mask


@pytest.mark.parametrize(
    ("name", "mode", "kind"),
    [
        ("a.jpg", "L", None),
        ("a.jpg", "CMYK", None),
        ("a.png", "RGBA", None),
        ("a.png", "P", None),
        ("a.webp", "RGB", None),
        ("a.avif", "RGB", None),
        ("a.tif", "RGBA", None),
        ("a.tif", "CMYK", None),
        ("a.tif", "P", None),
        ("a.tif", "RGB", None),
        ("a.bmp", "RGB", None),
        ("a.jpg", "RGB", "PNG"),
        ("a.JPG", "RGB", None),
    ],
)
def test_pictures_read_as_what_they_show(tmp_path, name, mode, kind):
    image = read_image(save_image(tmp_path / name, Image.new("RGB", (9, 7), (204, 102, 51)).convert(mode), format=kind))
    assert (image.mode, image.size) == ("RGB", (9, 7))
    assert image.getpixel((4, 3)) == pytest.approx((127,) * 3 if mode == "L" else (204, 102, 51), abs=3)


@pytest.mark.parametrize("name", ["grey.png", "grey.pgm", "grey.tif", "rgb.png"])
def test_16_bit_images_are_scaled(tmp_path, name):
    values = np.full((5, 5, 3), 100 * 257, np.uint16)
    if name == "rgb.png":
        (tmp_path / name).write_bytes(imagecodecs.png_encode(values))
    else:
        save_image(tmp_path / name, values[..., 0])
    assert read_image(tmp_path / name).getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
def test_exif_turns_are_applied_and_an_unturned_mask_is_named(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save_image(tmp_path / name, halves((0, 0, 0), (255, 255, 255)), exif=exif)
    image = read_image(path)
    assert image.size == read_size(path)[0] == SIZE
    assert image.getpixel((5, 2))[0] < 20 < 235 < image.getpixel((5, 45))[0]
    assert "EXIF" in size_problem(Pair(path, save_image(tmp_path / "mask.png", halves(0, 1))))


def test_the_real_ordinary_images():
    folder = shared("data/ordinary_images")
    images = {file.name: read_image(folder / file.name) for file in find_images([str(folder)])}
    assert len(images) == 12
    small = {name: np.asarray(image.resize((32, 32)), float) for name, image in images.items()}
    for first, second in (
        ("Landscape_1.jpg", "Landscape_6.jpg"),
        ("hopper.bmp", "hopper.tif"),
        ("hopper.bmp", "hopper.webp"),
    ):
        assert np.abs(small[first] - small[second]).mean() < 4
    assert small["16bit.cropped.tif"].max() < 255


def read_masks(folder, classes, *masks, ignore=None):
    for number, mask in enumerate(masks):
        save_image(folder / f"images/{number}.png", noise(size=SIZE))
        path = save_image(folder / f"labels/{number}.png", halves(0, 0) if isinstance(mask, bytes) else mask)
        if isinstance(mask, bytes):
            path.write_bytes(mask)
    (folder / "classes.txt").write_text(classes)
    data = open_datasets(str(folder), "train", None, ignore)[0]
    first, *_ = (data.labels.read(pair.mask) for pair in data.pairs)
    return first[0, [0, -1]].tolist()


def encoded(image, kind):
    Image.fromarray(image).save(stream := io.BytesIO(), kind)
    return stream.getvalue()


def tiff(values, **options):
    tifffile.imwrite(stream := io.BytesIO(), values, **options)
    return stream.getvalue()


def indexed(palette, left, right):
    mask = Image.fromarray(halves(left, right))
    mask.putpalette(palette)
    return mask


THREE, COLOURED = "a\nb\nc", "0 0 0 a\n255 0 0 b\n9 9 9 c"


@pytest.mark.parametrize(
    ("classes", "masks", "ignore", "wanted"),
    [
        (THREE, [palette_mask(halves(2, 255))], None, [2, 255]),
        (COLOURED, [palette_mask(halves(2, 1))], None, [2, 1]),
        (COLOURED, [halves((9, 9, 9), (255, 0, 0))], None, [2, 1]),
        (COLOURED, [halves((0, 0, 0, 0), (255, 0, 0, 255))], 0, [255, 1]),
        (THREE, [halves((1, 1, 1), (2, 2, 2))], None, [1, 2]),
        (THREE, [halves(1, 300, np.uint16)], 300, [1, 255]),
        (THREE, [imagecodecs.png_encode(halves((1, 0, 0), (2, 0, 0), np.uint16))], None, [1, 2]),
        ("a\nb", [halves(0, 255)], None, [0, 1]),
        ("a\nb", [halves((0, 0, 0), (255, 255, 255))], None, [0, 1]),
        ("a\nb", [halves(False, True, bool)], None, [0, 1]),
        ("a\nb", [halves(0, 255), halves(255, 1)], None, [0, 255]),
        ("a\nb", [encoded(halves(0, 255), "JPEG")], None, [0, 1]),
        ("a\nb", [tiff(halves(0, 255), photometric="miniswhite")], None, [0, 1]),
        ("a\nb", [tiff(halves(-1, 1, np.int16))], -1, [255, 1]),
        (THREE, [tiff(halves(1, 2, np.float32))], None, [1, 2]),
        (THREE, [halves((1, 0, 0, 255), (2, 0, 0, 255))], None, [1, 2]),
        (COLOURED, [indexed([9, 9, 9, 0, 0, 0, 255, 0, 0], 0, 2)], None, [2, 1]),
        (THREE, [indexed([2, 2, 2, 0, 0, 0], 0, 1)], None, [2, 0]),
        ("1 a\n2 b\n7 c", [halves(7, 1)], None, [2, 0]),
        ("id,name\n-1,void\n0,a\n1,b\n2,c", [tiff(halves(-1, 0, np.int8))], None, [255, 0]),
        ("0 a\n128 b\n255 c", [halves(128, 255)], None, [1, 2]),
        ("0 0 0 a\n100 100 100 b\n255 255 255 c", [halves(100, 255)], None, [1, 2]),
        ("0 0 0 a\n100 100 100 b\n255 255 255 c", [halves(1, 255)], None, [1, 255]),
        ("0 0 0 a\n1 2 3 b\n4 5 6 b", [halves((1, 2, 3), (4, 5, 6))], None, [1, 1]),
        ("a\nb", [halves(0, 255)], 255, [0, 255]),
    ],
    ids=lambda value: "",
)
def test_masks(tmp_path, classes, masks, ignore, wanted):
    assert read_masks(tmp_path, classes, *masks, ignore=ignore) == wanted


@pytest.mark.parametrize(
    ("classes", "masks", "message"),
    [
        (THREE, [halves(0, 26)], "value 26"),
        (COLOURED, [halves((0, 0, 0), (1, 2, 3))], r"colour \(1, 2, 3\)"),
        (COLOURED, [indexed([9, 9, 9, 1, 2, 3], 0, 1)], r"colour \(1, 2, 3\)"),
        (THREE, [halves((0, 0, 0), (1, 2, 3))], "colour mask"),
        (THREE, [halves((0, 0, 0), (255, 0, 0))], "colour mask"),
        (THREE, [indexed([0, 0, 0, 9, 0, 0], 0, 1), indexed([9, 0, 0, 0, 0, 0], 0, 1)], "gives it"),
        (THREE, [encoded(halves(0, 2), "JPEG")], "JPEG"),
        (THREE, [tiff(halves(0, 0.5, np.float32))], "whole numbers"),
        ("a\nb", [halves((0, 0, 0, 0), (0, 0, 0, 255))], "alpha"),
        ("a\nb", [halves(0, 255), halves(0, 1)], "holds 255"),
    ],
    ids=lambda value: "",
)
def test_doubtful_masks_are_named(tmp_path, classes, masks, message):
    with pytest.raises(gkd.GkdError, match=rf"0\.png.*{message}"):
        read_masks(tmp_path, classes, *masks)


RAMP = np.linspace(0, 1, 64 * 64).reshape(64, 64)


def spoilt(values, fill, rows):
    values[:rows, :32] = fill
    return values


@pytest.mark.parametrize(
    "values",
    [
        (RAMP * 4095).astype(np.uint16),
        (RAMP * 900 + 29000).astype(np.uint16),
        (RAMP * 3000 - 1000).astype(np.int16),
        (RAMP * 1e6).astype(np.int32),
        (RAMP * 0.2).astype(np.float32),
        RAMP * 10000,
        spoilt((RAMP * 4095).astype(np.uint16), 65535, 1),
        spoilt(RAMP.astype(np.float32), np.nan, 9),
        spoilt((RAMP * 3000).astype(np.int16), -9999, 9),
    ],
    ids=["12 bits", "thermal", "signed", "32 bits", "dim floats", "reflectance", "hot pixels", "NaN", "no data"],
)
def test_deep_images_keep_their_contrast_and_scale_alike_from_memory(tmp_path, values):
    tifffile.imwrite(tmp_path / "a.tif", values)
    pixels = np.asarray(read_image(tmp_path / "a.tif"))
    assert len(np.unique(pixels)) > 150
    assert np.corrcoef(pixels[9:, :, 0].ravel(), RAMP[9:].ravel())[0, 1] > 0.999
    assert np.abs(np.asarray(to_rgb(Image.fromarray(values))) - pixels.astype(int)).max() <= 1


@pytest.mark.parametrize(
    ("arrange", "options"),
    [
        (lambda rgb: np.moveaxis(rgb, 2, 0), {"imagej": True, "metadata": {"axes": "CYX"}}),
        (lambda rgb: np.moveaxis(rgb, 2, 0), {"photometric": "rgb", "planarconfig": "separate"}),
        (lambda rgb: np.dstack([rgb, rgb]), {"photometric": "minisblack", "planarconfig": "contig"}),
        (lambda rgb: rgb.astype(np.uint16) * 257, {"photometric": "rgb", "byteorder": ">", "compression": "lzw"}),
        (lambda rgb: np.rot90(rgb).astype(np.uint16) * 257, {"extratags": [(274, "H", 1, 6, True)]}),
    ],
    ids=["pages", "planes", "six bands", "big-endian", "turned"],
)
def test_a_tiffs_first_three_channels_are_the_picture(tmp_path, arrange, options):
    tifffile.imwrite(tmp_path / "a.tif", arrange(noise()), **options)
    assert np.array_equal(read_image(tmp_path / "a.tif"), noise())


def test_a_stack_of_pages_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((5, 8, 8), np.uint8))
    with pytest.raises(gkd.GkdError, match="5 pages"):
        read_image(tmp_path / "a.tif")
    for _ in range(2):
        tifffile.imwrite(tmp_path / "b.tif", np.zeros((8, 8), np.uint8), append=True)
    with pytest.raises(gkd.GkdError, match="2 pages"):
        read_image(tmp_path / "b.tif")


def test_reading_images_changes_no_warning_filter():
    code = "import warnings, gkd_offline.data.images; assert 'Bomb' not in str(warnings.filters)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("text", "coloured"),
    [
        ("café\ntraffic light", False),
        ("\ufeffcafé  \r\n\r\n traffic light\t\r\n\r\n", False),
        ("cafe\u0301\rtraffic light\r", False),
        ("__ignore__\n# mine\ncafé\ntraffic light", False),
        ("name\ncafé\ntraffic light", False),
        ("id name\n0 café\n1 traffic light", False),
        ("pixel_value,category\n1,traffic light\n0,café", False),
        ("class,name\n1,traffic light\n0,café", False),
        ("1: traffic light\n0: café", False),
        ("name,id\ncafé,0\ntraffic light,1", False),
        ('["café", "traffic light"]', False),
        ('{"traffic light": 1, "café": 0}', False),
        ('{"categories": [{"id": 1, "name": "traffic light"}, {"id": 0, "name": "café"}]}', False),
        ('{"classes": [{"title": "café", "color": "#010203"}, {"title": "traffic light", "color": "#FF0010"}]}', True),
        ("1 2 3\t\tcafé\n255 0 16 traffic light", True),
        ('name,r,g,b\n"café",1,2,3\ntraffic light, 255, 0, 16', True),
        ("B;G;R;Class name;Remarks\n3;2;1;café;warm\n16;0;255;traffic light;", True),
        ("#010203 café\ntraffic light;#FF0010", True),
        ("# label:color_rgb:parts:actions\ncafé:1,2,3::\ntraffic light:255,0,16::", True),
        ("0,café,1,2,3\n1,traffic light,255,0,16", True),
    ],
)
def test_class_files(tmp_path, text, coloured):
    (tmp_path / "classes.txt").write_bytes(text.encode())
    wanted = {"café": (0, (1, 2, 3))[: 1 + coloured], "traffic light": (1, (255, 0, 16))[: 1 + coloured]}
    assert list(read_class_file(tmp_path / "classes.txt").classes.items()) == list(wanted.items())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\na", "twice"),
        (b"Mine\n0 a\n1 b", "has no number"),
        (b"id,trainId,name\n7,0,a\n8,1,b", "Keep only"),
        (b"a,1.0,2.0,3.0\nb,0.0,0.0,0.0", "whole numbers"),
        (b"a", "lists 1 classes"),
        (b"1 a\n1 b", "twice"),
        (b"label\na\nb", "heading or a class"),
        (b"1 2 3 a\nb", "'b' has no colour"),
        (b"1 2 300 a\n0 0 0 b", "not a colour"),
        (b"caf\xe9\nb", "UTF-8"),
    ],
)
def test_ambiguous_class_files_are_errors(tmp_path, data, message):
    (tmp_path / "classes.txt").write_bytes(data)
    with pytest.raises(gkd.GkdError, match=message):
        read_class_file(tmp_path / "classes.txt")


def test_a_tables_only_heading_is_no_class(tmp_path):
    (file := tmp_path / "classes.csv").write_text("label\na\nb")
    assert list(read_class_file(file).classes) == ["a", "b"]
    file.write_text("My classes\nlabel\na\nb")
    with pytest.raises(gkd.GkdError, match="may be a heading"):
        read_class_file(file)


@given(st.integers(0, 999), st.sampled_from([None, 20, 90]))
def test_crops_keep_pixels_and_labels_together(seed, short_side):
    labels = np.random.default_rng(seed).integers(0, 2, (3, 4), dtype=np.uint8).repeat(30, 0).repeat(30, 1)
    image = Image.fromarray(labels * 255).convert("RGB")
    pixels, target = random_crop(image, labels, 48, short_side, np.random.default_rng(seed))
    assert (target != 255).any()
    assert ((pixels[..., 0] > 127) == (target == 1))[target != 255].mean() > 0.93


@given(st.integers(0, 999))
def test_colour_jitter_keeps_grey_grey(seed):
    jittered = apply_colour(
        torch.full((1, 3, 2, 2), 100), torch.from_numpy(colour_jitter(np.random.default_rng(seed)))[None]
    )
    assert jittered.std() < 1e-3
    assert 34 <= jittered.mean() <= 198
