"""What each augmentation does to pixels, against PyTorch, Pillow, NumPy and colorsys."""

import colorsys
import itertools
import math

import numpy as np
import PIL.Image
import pytest
import torch
from data.helpers import Items

from singe import data
from singe.data import augment

RNG = np.random.default_rng(0)
FLOATS = RNG.random((3, 13, 18))
BYTES = RNG.integers(0, 256, (3, 13, 18), np.uint8)
PLACES = np.arange(13 * 18).reshape(13, 18)


def draws(transform, item, count):
    """Seeded results."""
    (batch,) = data.DataLoader(Items(count, lambda _: transform(item)), count, batcher=list)
    return batch


def key(array):
    return array.shape, array.tobytes()


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
@pytest.mark.parametrize(
    ("padding", "widths"),
    [(1, [(1, 1), (1, 1)]), ((2, 0), [(0, 0), (2, 2)]), ((0, 5, 1, 2), [(5, 2), (0, 1)])],
)
def test_a_crop_is_any_window_of_the_padded_image(padding, widths, mode):
    image = BYTES[:, :3, :4]
    padded = np.pad(image, [(0, 0), *widths], mode)
    corners = itertools.product(range(padded.shape[1] - 1), range(padded.shape[2] - 2))
    expected = {key(padded[:, y : y + 2, x : x + 3]) for y, x in corners}
    found = draws(augment.RandomCrop((2, 3), padding, padding_mode=mode), image, 300)
    assert set(map(key, found)) == expected


def test_a_small_image_is_padded_if_needed_with_a_colour():
    crop = augment.RandomCrop((3, 1), pad_if_needed=True, fill=(7, 8))
    found = {tuple(x.ravel().tolist()) for x in draws(crop, np.ones((2, 1, 1), np.uint8), 40)}
    assert found == {(1, 7, 7, 1, 8, 8), (7, 1, 7, 8, 1, 8), (7, 7, 1, 8, 8, 1)}


def test_a_centre_crop_cuts_and_pads():
    np.testing.assert_array_equal(augment.CenterCrop((5, 15))(BYTES), BYTES[:, 4:9, 2:17])
    expected = np.pad(BYTES[:, :, 1:17], [(0, 0), (1, 2), (0, 0)])
    np.testing.assert_array_equal(augment.CenterCrop(16)(BYTES), expected, strict=True)


@pytest.mark.parametrize("size", [(5, 7), (13, 40), (30, 4), (1, 1), (13, 18)])
@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest-exact"])
def test_resizing_is_pytorchs(mode, antialias, size):
    def expected(image):
        x, smooth = torch.tensor(image[None], dtype=torch.float64), mode != "nearest-exact"
        return torch.nn.functional.interpolate(x, size, mode=mode, antialias=antialias and smooth)[
            0
        ]

    resize = augment.Resize(size, mode, antialias=antialias)
    np.testing.assert_allclose(resize(FLOATS), expected(FLOATS), atol=1e-12)
    np.testing.assert_allclose(resize(BYTES), expected(BYTES).clip(0, 255), atol=0.501)


@pytest.mark.parametrize(
    ("shape", "options", "size"),
    [((13, 18), {}, (6, 8)), ((18, 13), {}, (8, 6)), ((10, 40), {"max_size": 12}, (3, 12))],
)
def test_one_number_is_the_shorter_side(shape, options, size):
    assert augment.Resize(6, **options)(np.zeros(shape)).shape == size


def test_a_resized_crop_has_an_area_and_a_ratio_within_its_bounds():
    crop = augment.RandomResizedCrop((60, 90), (0.1, 0.4), (1, 2), "nearest")
    found = np.array(draws(crop, np.indices((60, 90)), 300))
    first, last = found.min((2, 3)), found.max((2, 3))
    height, width = (last - first + 1).T
    for values, ends in [(height * width / 5400, (0.1, 0.4)), (width / height, (1, 2))]:
        assert (values.min(), values.max()) == pytest.approx(ends, rel=0.06)
    assert (first.min(0).tolist(), last.max(0).tolist()) == ([0, 0], [59, 89])


@pytest.mark.parametrize(
    ("ratio", "rows", "columns"),
    [((2, 3), (2, 11), (0, 18)), ((0.5, 1), (0, 13), (2, 15)), ((1, 2), (0, 13), (0, 18))],
)
def test_a_resized_crop_that_never_fits_is_from_the_middle(ratio, rows, columns):
    expected = augment.Resize((8, 8))(FLOATS[:, slice(*rows), slice(*columns)])
    np.testing.assert_array_equal(augment.RandomResizedCrop(8, (2, 3), ratio)(FLOATS), expected)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (augment.RandomHorizontalFlip, BYTES[:, :, ::-1]),
        (augment.RandomVerticalFlip, BYTES[:, ::-1]),
        (lambda p: augment.RandomApply([np.invert, np.flipud], p), ~BYTES[::-1]),
        (lambda p: augment.RandomChoice([np.invert, np.copy], [4 * p, 3]), ~BYTES),
        (augment.RandomGrayscale, [np.rint(np.tensordot([0.299, 0.587, 0.114], BYTES, 1))] * 3),
    ],
)
def test_a_change_is_made_with_its_probability(make, expected):
    found = draws(make(0.25), BYTES, 400)
    changed = [x for x in found if not np.array_equal(x, BYTES)]
    assert 70 < len(changed) < 130
    assert np.mean(np.array(changed) != np.array(expected)) < 0.005  # float32 at a tie


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("turns", range(-1, 4))
def test_quarter_turns_are_exact(turns, interpolation):
    turn = augment.RandomRotation((90 * turns,) * 2, interpolation, expand=True)
    np.testing.assert_array_equal(turn(BYTES), np.rot90(BYTES, turns, (1, 2)), strict=True)


@pytest.mark.parametrize("center", [None, (3, 9.5)])
def test_a_rotation_is_pillows(center):
    picture = PIL.Image.fromarray(BYTES.transpose(1, 2, 0))
    expected = picture.rotate(23, center=center, fillcolor=(1, 2, 3))
    found = augment.RandomRotation((23, 23), center=center, fill=(1, 2, 3))(BYTES)
    np.testing.assert_array_equal(found.transpose(1, 2, 0), expected)


def test_an_expanded_rotation_loses_nothing():
    found = augment.RandomRotation((30, 30), "bilinear", expand=True)(np.ones((40, 60)))
    assert found.shape == (65, 72)
    assert found.sum() == pytest.approx(2400, rel=1e-3)


def test_angles_are_uniform_within_their_bounds():
    spot = np.zeros((41, 41))
    spot[19:22, 35:38] = 1
    found = np.array(draws(augment.RandomRotation(40, "bilinear"), spot, 200))
    y, x = ((found * (places - 20)).sum((1, 2)) for places in np.indices(spot.shape))
    quartiles = np.quantile(np.degrees(np.arctan2(y, x)), [0, 0.25, 0.5, 0.75, 1])
    np.testing.assert_allclose(quartiles[[0, 4]], [-40, 40], atol=1.5)
    np.testing.assert_allclose(quartiles[1:4], [-20, 0, 20], atol=8)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_an_affine_map_is_pytorchs_grid_sample_of_its_matrix(mode, monkeypatch):
    monkeypatch.setattr("singe.data.augment.resampling._STRIP", 100)
    angle, along_x, along_y = np.radians([25, 10, -20])
    turn = [[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]
    shear = np.array([[1, 0], [-math.tan(along_y), 1]]) @ [[1, -math.tan(along_x)], [0, 1]]
    half = np.array([9, 6.5])
    places = np.stack(np.indices((13, 18))[::-1], -1) + 0.5 - half
    grid = torch.tensor(places @ np.linalg.inv(0.8 * (turn @ shear)).T / half)[None]
    moved = torch.nn.functional.grid_sample(
        torch.tensor(FLOATS - 0.5)[None], grid, mode, align_corners=False
    )
    affine = augment.RandomAffine((25, 25), None, (0.8, 0.8), (10, 10, -20, -20), mode, fill=0.5)
    np.testing.assert_allclose(affine(FLOATS), moved[0] + 0.5, atol=1e-10)


def test_shifts_are_whole_pixels_up_to_a_share_of_each_side():
    found = draws(augment.RandomAffine(0, translate=(2 / 18, 1 / 13)), PLACES, 300)
    shifts = {divmod(x[6, 9].item(), 18) for x in found}
    assert shifts == set(itertools.product(range(5, 8), range(7, 12)))


def jittered(image, role, amount):
    grey = np.tensordot([0.299, 0.587, 0.114], image, 1)
    if role == "hue":
        hue, *rest = np.vectorize(colorsys.rgb_to_hsv)(*image)
        return np.array(np.vectorize(colorsys.hsv_to_rgb)((hue + amount) % 1, *rest))
    base = {"brightness": 0, "contrast": grey.mean(), "saturation": grey}[role]
    return (base + amount * (image - base)).clip(0, 1)


@pytest.mark.parametrize(
    ("role", "amount"),
    [
        *itertools.product(["brightness", "contrast", "saturation"], [0, 0.6, 1.7]),
        *itertools.product(["hue"], [-0.5, -0.1, 0.3]),
    ],
)
def test_a_colour_change_follows_its_formula(role, amount):
    image = BYTES.copy()
    image[:, 0, :4] = [[0, 255, 90, 200], [0, 255, 90, 200], [0, 255, 90, 0]]
    jitter, expected = (
        augment.ColorJitter(**{role: (amount, amount)}),
        jittered(image / 255, role, amount),
    )
    np.testing.assert_allclose(jitter(image / 255), expected, atol=1e-12)
    np.testing.assert_allclose(jitter(image), 255 * expected, atol=0.501)
    np.testing.assert_allclose(jitter(image * np.uint16(257)), 65535 * expected, atol=0.6)

    with_alpha = jitter(np.concatenate([image, image[:1]]))
    np.testing.assert_array_equal(with_alpha, [*jitter(image), image[0]])
    grey = FLOATS[0]
    np.testing.assert_allclose(
        jitter(grey), jittered(np.array([grey] * 3), role, amount)[0], 0, 1e-12
    )


def test_colour_changes_come_in_any_order_and_by_any_amount():
    found = draws(augment.ColorJitter((1.5, 1.5), (2, 2), hue=(0.2, 0.2)), FLOATS, 80)
    assert len(set(map(key, found))) == 6
    factors = np.ravel(draws(augment.ColorJitter(brightness=1.5), np.full((1, 1), 0.1), 300)) * 10
    assert (factors.min(), factors.max()) == pytest.approx((0, 2.5), abs=0.05)


def test_erasing_paints_one_rectangle_within_its_bounds():
    erase = augment.RandomErasing(0.5, (0.1, 0.3), (1, 2), value=(1, 2))
    found = np.array(draws(erase, np.zeros((2, 80, 60), np.uint8), 400))
    np.testing.assert_array_equal(found[:, 1], 2 * found[:, 0])
    painted = found[found.any((1, 2, 3)), 0]
    height, width = painted.any(2).sum(1), painted.any(1).sum(1)
    assert 160 < len(painted) < 240
    np.testing.assert_array_equal(painted.sum((1, 2)), height * width)
    for values, ends in [(height * width / 4800, (0.1, 0.3)), (height / width, (1, 2))]:
        assert (values.min(), values.max()) == pytest.approx(ends, rel=0.06)
    assert not augment.RandomErasing(1, (1, 1), value=1)(np.zeros((5, 5))).any()


@pytest.mark.parametrize(("dtype", "mean", "std"), [(np.float32, 0, 1), (np.uint8, 127.5, 73.9)])
def test_erasing_with_noise(dtype, mean, std):
    erase = augment.RandomErasing(1, (0.3, 0.3), (1, 1), "random")
    (found,) = draws(erase, np.zeros((3, 80, 80), dtype), 1)
    noise = found[:, found.any(0)]
    assert (noise.mean(), noise.std()) == pytest.approx((mean, std), abs=0.05 * std)
