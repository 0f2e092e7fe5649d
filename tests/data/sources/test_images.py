import io
import sys

import numpy as np
import pytest
from PIL import Image

import singe
from singe import data
from singe.data.sources.images.decoding import read_image

GREYS = np.array([[0, 60, 120], [180, 240, 255]], np.uint8)
COLOURS = np.dstack([GREYS, GREYS[::-1], GREYS[:, ::-1]])
ORIENTATION = 0x0112


def write(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(COLOURS)).save(path, **options)
    return path


def folder(root, *names):
    """Images where a name has an ending, and empty folders elsewhere."""
    for name in names:
        write(root / name, format="PNG") if "." in name else (root / name).mkdir(parents=True)
    return root


def assert_pixels(found, expected):
    expected = np.broadcast_to(np.atleast_3d(expected), (*expected.shape[:2], 3))
    np.testing.assert_array_equal(found, expected.transpose(2, 0, 1), strict=True)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        *((f"a.{end}", Image.fromarray(COLOURS), COLOURS) for end in ("png", "BMP", "ppm", "tga")),
        ("palette.png", Image.fromarray(COLOURS).quantize(), COLOURS),
        ("palette.gif", Image.fromarray(COLOURS).quantize(), COLOURS),
        ("opaque.png", Image.fromarray(COLOURS).convert("RGBA"), COLOURS),
        ("cmyk.tif", Image.fromarray(COLOURS).convert("CMYK"), COLOURS),
        ("grey.png", Image.fromarray(GREYS), GREYS),
        ("bits.png", Image.fromarray(GREYS > 99), (GREYS > 99) * np.uint8(255)),
        ("16-bit.png", Image.fromarray(GREYS * np.uint16(257)), GREYS),
        ("16-bit.tiff", Image.fromarray((GREYS * np.uint16(257)).astype(">u2")), GREYS),
        ("float.tiff", Image.fromarray(GREYS / np.float32(255)), GREYS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_mode_gives_the_same_pixels(tmp_path, name, image, expected):
    write(tmp_path / "cat" / name, image)
    ((pixels, label),) = data.ImageFolder(tmp_path)
    assert_pixels(pixels, expected)
    assert label == 0


def test_a_cmyk_jpeg_keeps_its_colour(tmp_path):
    red = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    assert read_image(write(tmp_path / "a.jpg", red))[:, 0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (Image.fromarray(np.array([[[0, 0, 0, 0], [9, 9, 9, 255]]], np.uint8)), {}),
        (Image.fromarray(np.array([[[0, 0], [9, 255]]], np.uint8)), {}),
        (Image.fromarray(np.array([[0, 9]], np.uint8)).convert("P"), {"transparency": 0}),
        (Image.fromarray(np.array([[0, 9 * 257]], np.uint16)), {"transparency": 0}),
    ],
    ids=["RGBA", "LA", "P", "16-bit"],
)
def test_transparency_is_white_unless_alpha_is_asked_for(tmp_path, image, options):
    path = write(tmp_path / "a.png", image, **options)
    assert read_image(path).tolist() == [[[255, 9]]] * 3
    assert read_image(path, mode="L").tolist() == [[[255, 9]]]
    assert read_image(path, mode="RGBA")[3].tolist() == [[0, 255]]


@pytest.mark.parametrize("ending", ["png", "tiff", "webp"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, COLOURS[:, ::-1]),
        (3, np.rot90(COLOURS, 2)),
        (5, COLOURS.transpose(1, 0, 2)),
        (6, np.rot90(COLOURS)),
        (8, np.rot90(COLOURS, -1)),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_exif_orientation_is_undone(tmp_path, ending, orientation, stored):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    path = write(tmp_path / f"a.{ending}", Image.fromarray(stored), exif=exif, lossless=True)
    assert_pixels(read_image(path), COLOURS)


def test_a_photo_is_turned_before_it_is_scaled(tmp_path):
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    white_on_the_left = np.tile(np.repeat(np.uint8([255, 0]), 256), (256, 1))
    path = write(tmp_path / "a.jpg", Image.fromarray(white_on_the_left), exif=exif)
    pixels = read_image(path, (8, 4), "L")
    assert pixels.shape == (1, 8, 4)
    assert (pixels[0, :3].min(), pixels[0, 5:].max()) == (255, 0)


def test_a_broken_exif_block_spoils_no_pixels(tmp_path):
    assert_pixels(read_image(write(tmp_path / "a.png", exif=b"Exif\0\0nonsense")), COLOURS)


def test_mixed_sizes_are_scaled_or_named(tmp_path):
    write(tmp_path / "cat" / "small.png", Image.new("L", (3, 5), 7))
    write(tmp_path / "dog" / "large.png", Image.new("RGB", (40, 30), (7, 7, 7)))
    ((x, y),) = data.DataLoader(data.ImageFolder(tmp_path, size=(4, 6)), 2, workers=1)
    np.testing.assert_array_equal(x.numpy(), np.full((2, 3, 4, 6), 7, np.uint8), strict=True)
    assert (y.tolist(), y.dtype) == ([0, 1], singe.int64)

    unscaled = data.subset(data.ImageFolder(tmp_path), [1, 0])
    with pytest.raises(singe.SingeError, match=r"large.png.*\(3, 30, 40\).*small.png.*size="):
        list(data.DataLoader(unscaled, 2))


def encoded(format, image=None):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    (image or Image.fromarray(noise)).save(file := io.BytesIO(), format)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"<!DOCTYPE html><html>", "starts with b'<!DOCTYPE"),
        (encoded("JPEG")[:1500], "damaged.*truncated"),
        (encoded("PNG")[:1500], "damaged"),
        (encoded("EPS"), "not an image"),
        (b"P5 60000 60000 255 ", "exceeds limit"),
        (encoded("TIFF", Image.new("F", (1, 1), 300)), "not within 0 to 1"),
    ],
    ids=range(7),
)
def test_a_broken_image_is_named(tmp_path, content, cause):
    (folder(tmp_path, "cat/a.png") / "cat" / "broken.jpg").write_bytes(content)
    with pytest.raises(OSError, match=f"item 1 of ImageFolder.*broken.jpg.*{cause}"):
        list(data.DataLoader(data.ImageFolder(tmp_path), workers=1))


@pytest.mark.parametrize("bee", ["bee", "bee/.gitkeep.png", "bee/notes.txt"])
def test_labels_agree_between_training_and_validation(tmp_path, bee):
    training = folder(tmp_path / "a", "ant/1.png", "bee/1.png", "cow/1.png", ".cache/1.png")
    validation = folder(tmp_path / "b", "ant/1.png", bee, "cow/1.png")
    classes = data.ImageFolder(training).classes
    assert classes == data.ImageFolder(validation).classes == ["ant", "bee", "cow"]
    assert [label for _, label in data.ImageFolder(training)] == [0, 1, 2]
    assert [label for _, label in data.ImageFolder(validation)] == [0, 2]
    assert [label for _, label in data.ImageFolder(validation, classes)] == [0, 2]

    folder(validation, "asp/1.png")
    with pytest.raises(singe.SingeError, match=r"unknown classes \['asp'\]"):
        data.ImageFolder(validation, classes)


def test_given_classes_set_the_labels_however_accents_are_spelt(tmp_path):
    root = folder(tmp_path, "ant/1.png", "e\u0301lan/1.png", "unused")
    dataset = data.ImageFolder(root, ["\xe9lan", "absent", "ant"])
    assert [path.parent.name for path in dataset.paths] == ["e\u0301lan", "ant"]
    assert dataset.labels == [0, 2]


def test_nested_images_are_found_in_order_and_strays_are_not(tmp_path):
    images = ["cat/2024/june/c.Jpeg", "cat/a.JPG", "cat/album.png/d.png", "cat/b.png"]
    strays = ["cover.png", "cat/._a.JPG", "cat/Thumbs.db", "cat/a.xml", "__MACOSX/cat/a.JPG"]
    root = folder(tmp_path, *images[::-1], *strays, "cat/.ipynb_checkpoints/a.png")
    dataset = data.ImageFolder(root)
    assert (dataset.classes, dataset.paths) == (["cat"], [root / name for name in images])


@pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")
def test_links_are_followed_without_loops_and_dead_ones_are_named(tmp_path):
    root = folder(tmp_path / "root", "cat/a.png")
    (root / "dog").symlink_to(folder(tmp_path / "elsewhere", "b.png"))
    (root / "cat" / "up").symlink_to(root)
    (root / "cat" / "itself").symlink_to("itself")
    (root / "dog" / "gone.png").symlink_to("nowhere")
    dataset = data.ImageFolder(root)
    assert [path.name for path in dataset.paths] == ["a.png", "b.png", "gone.png"]
    with pytest.raises(OSError, match=r"cannot read .*gone.png"):
        list(dataset)

    (root / "cow").symlink_to("nowhere")
    with pytest.raises(OSError, match="cow is a link to nothing"):
        data.ImageFolder(root)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cat/a.png", "cat/phone.HEIC"], "phone.HEIC are left out"),
        (["train/cat/a.png", "val/cat/a.png"], "look like splits"),
    ],
)
def test_a_likely_mistake_warns(tmp_path, names, message):
    with pytest.warns(singe.SingeWarning, match=message):
        data.ImageFolder(folder(tmp_path, *names))


@pytest.mark.parametrize(
    ("place", "options", "message"),
    [
        ("nothing", {}, "cannot list .*nothing"),
        ("cat/a.png", {}, "cannot list .*a.png"),
        ("cat", {}, "cat has no subfolder with images"),
        ("", {"classes": "cat"}, "list of names"),
        ("", {"classes": {"cat": 0}}, "list of names"),
        ("", {"classes": 1}, "list of names"),
        ("", {"classes": ["cat", "cat"]}, "twice"),
        ("", {"size": 0}, "size must be at least 1"),
        ("", {"size": (3, 8, 8)}, r"\(height, width\)"),
        ("", {"mode": "BGR"}, "mode must be"),
    ],
)
def test_a_wrong_argument_is_refused(tmp_path, place, options, message):
    with pytest.raises(singe.SingeError, match=message):
        data.ImageFolder(folder(tmp_path, "cat/a.png") / place, **options)


def test_without_pillow_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ImportError, match="images extra"):
        data.ImageFolder(tmp_path)
