"""What the augmentations take and give: items, masks, types, and what they refuse."""

import collections
import dataclasses
import pickle

import ml_dtypes
import numpy as np
import PIL.Image
import pytest
import torch

import singe
from singe import data
from singe.data import augment

IMAGE = np.random.default_rng(0).integers(0, 256, (3, 12, 16), np.uint8)
MASK = (IMAGE[0] // 64 * 10).astype(np.int64)
FLIP = augment.RandomHorizontalFlip(1)
MOVES = [
    FLIP,
    augment.RandomVerticalFlip(0),
    augment.RandomCrop(8),
    augment.RandomCrop(12, 3),
    augment.RandomCrop(12, 3, padding_mode="reflect"),
    augment.CenterCrop((12, 16)),
    augment.Resize((12, 16)),
    augment.Resize(20, "bicubic"),
    augment.RandomResizedCrop(9),
    augment.RandomRotation(40, "bilinear", expand=True),
    augment.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 10),
]
PAINTS = [
    augment.ColorJitter(0.4, 0.4, 0.4, 0.2),
    augment.RandomGrayscale(1),
    augment.RandomErasing(1),
    augment.RandomErasing(1, value="random"),
]
NESTED = [augment.Compose([]), augment.RandomChoice([augment.RandomApply(MOVES[2:] + PAINTS, 1)])]


def named(transform):
    return type(transform).__name__


def seeded(transform, item):
    ((result,),) = data.DataLoader(data.map([item], transform), batcher=list)
    return result


@pytest.mark.parametrize("transform", MOVES + PAINTS + NESTED, ids=named)
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, ml_dtypes.bfloat16, np.float32, float])
def test_a_result_has_the_type_of_its_input_in_new_memory(transform, dtype):
    for pixels in (IMAGE, IMAGE[:1], IMAGE[0]):
        image = pixels.copy() if dtype is np.uint8 else (pixels / 255).astype(dtype)
        image.flags.writeable = False
        result, label = seeded(transform, (image, 7))
        assert (result.dtype, result.shape[:-2], label) == (dtype, image.shape[:-2], 7)
        assert result.flags.writeable and result.flags.c_contiguous
        assert not np.shares_memory(result, image)


@pytest.mark.parametrize("transform", MOVES + PAINTS + NESTED, ids=named)
def test_frames_and_marked_images_share_a_draw_which_survives_pickling(transform):
    expected = seeded(transform, IMAGE)
    frames = seeded(pickle.loads(pickle.dumps(transform)), np.array([IMAGE, IMAGE]))
    np.testing.assert_array_equal(frames, [expected] * 2)
    pair = seeded(transform, [augment.Image(IMAGE), augment.Image(IMAGE)])
    np.testing.assert_array_equal(pair, [expected] * 2)


@pytest.mark.parametrize("transform", MOVES, ids=named)
def test_a_mask_moves_with_its_image_and_gains_no_class(transform):
    mask = np.zeros((48, 64), np.int64)
    mask[5:27, 9:35] = 10
    items = data.map([(mask[None] / 10, mask, mask > 0)] * 10, transform)
    for ((image, moved, flags),) in data.DataLoader(items, batcher=list):
        assert (moved.dtype, flags.dtype) == (np.int64, bool)
        np.testing.assert_array_equal(moved, 10 * flags)
        assert (np.abs(image[0] - flags) < 0.8).all()


@pytest.mark.parametrize("transform", PAINTS, ids=named)
def test_colour_changes_and_erasing_leave_a_mask_alone(transform):
    image, mask, depth = seeded(transform, (IMAGE, MASK, augment.Mask(IMAGE / 3)))
    assert not np.array_equal(image, IMAGE)
    np.testing.assert_array_equal(mask, MASK)
    np.testing.assert_array_equal(depth, IMAGE / 3)


def test_a_mark_lasts_through_transforms_but_not_through_arithmetic():
    image, mask = FLIP(FLIP(IMAGE[0], augment.Mask(MASK)))
    assert (type(image), type(mask)) == (np.ndarray, augment.Mask)
    assert (type(image * mask), type(mask.sum())) == (np.ndarray, np.int64)
    ((_, batch),) = data.DataLoader([(image, mask)])
    assert batch.tolist() == [MASK.tolist()]


@pytest.mark.parametrize(
    ("fill", "expected"),
    [(9, (9, 9)), ({augment.Mask: -100}, (0, -100)), ({augment.Image: (4, 5, 6)}, (4, 0))],
)
def test_images_and_masks_have_their_fills(fill, expected):
    image, mask = augment.RandomRotation((45, 45), fill=fill)(IMAGE, MASK)
    assert (image[0, 0, 0], mask[0, 0]) == expected


@dataclasses.dataclass
class Sample:
    mask: np.ndarray
    more: dict


def test_an_item_keeps_its_nesting_and_its_other_fields():
    Pair, scores = collections.namedtuple("Pair", "image scores"), np.arange(3.0)
    found = FLIP(Sample(MASK, {"name": "cat", "none": None, "pair": Pair(IMAGE, scores)}))
    assert (found.more["name"], found.more["none"]) == ("cat", None)
    assert found.more["pair"].scores is scores
    np.testing.assert_array_equal(found.more["pair"].image, IMAGE[..., ::-1])
    np.testing.assert_array_equal(found.mask, MASK[..., ::-1])


def test_tensors_stay_tensors(mode):
    for make in (singe.tensor, torch.tensor):
        image, label = given = make(IMAGE), make([1, 2])
        erased, same = augment.RandomErasing(1)(given)
        assert (type(erased), erased.dtype, erased.device) == (
            type(image),
            image.dtype,
            image.device,
        )
        assert same is label
        assert FLIP(image).tolist() == IMAGE[..., ::-1].tolist()


def test_pillow_images_become_arrays():
    picture = PIL.Image.fromarray(IMAGE.transpose(1, 2, 0))
    palette = PIL.Image.fromarray(MASK.astype(np.uint8))
    palette.putpalette(range(255, 0, -1))
    image, mask = FLIP(picture, augment.Mask(palette))
    np.testing.assert_array_equal(image, IMAGE[..., ::-1], strict=True)
    np.testing.assert_array_equal(mask, MASK[..., ::-1])
    assert FLIP(picture.convert("L")).shape == (1, 12, 16)
    with pytest.raises(TypeError, match=r"not P.*augment\.Mask"):
        FLIP(picture, palette)


def test_a_function_gets_a_copy_of_the_image_alone():
    def halve(image):
        image //= 2
        return image

    given = IMAGE.copy()
    image, mask, label = augment.Compose([halve, FLIP, lambda x: x / 255])(given, MASK, 3)
    np.testing.assert_array_equal(image, IMAGE[..., ::-1] // 2 / 255)
    np.testing.assert_array_equal(mask, MASK[..., ::-1])
    np.testing.assert_array_equal(given, IMAGE)
    assert label == 3


def test_a_transform_prints_its_settings():
    assert repr(augment.Compose([FLIP])) == "Compose(transforms=[RandomHorizontalFlip(p=1.0)])"


FOREIGN = type("Normalize", (), {"__module__": "torchvision.transforms.v2", "__call__": print})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FLIP(np.zeros(784), 3), r"Flip: found no image.* ndarray \(784,\), int"),
        (lambda: FLIP(IMAGE.transpose(1, 2, 0)), r"\(12, 16, 3\) looks as if its channels were"),
        (lambda: FLIP(IMAGE, MASK / 2), r"cannot tell images from masks among field 0 \(3, 12"),
        (lambda: FLIP(IMAGE, MASK[None]), "cannot tell images from masks"),
        (lambda: FLIP(IMAGE[0], MASK), "cannot tell images from masks"),
        (lambda: FLIP(augment.Image(IMAGE), IMAGE), "cannot tell images from masks"),
        (lambda: FLIP({"x": IMAGE, "boxes": np.ones((2, 4))}), r"differ.*field boxes \(2, 4\)"),
        (lambda: FLIP(IMAGE[:, :0]), "no pixels"),
        (lambda: augment.Mask([1, 2]), "Mask: expected an array"),
        (lambda: augment.RandomCrop(13)(IMAGE), "too small.*pad_if_needed"),
        (lambda: augment.RandomCrop(0), "size must be at least 1"),
        (lambda: augment.RandomCrop((3, 8, 8)), "size must be 1 or 2 numbers"),
        (lambda: augment.RandomCrop(8, (1, 2, 3)), "padding must be 1 or 2 or 4"),
        (lambda: augment.RandomCrop(8, padding_mode="wrap"), "padding_mode must be one of"),
        (lambda: augment.RandomCrop(8, fill=1, padding_mode="edge"), "fill is only for"),
        (lambda: augment.RandomCrop(8, fill=0.5)(IMAGE), "0.5, which does not fit uint8"),
        (lambda: augment.RandomCrop(8, fill=256)(IMAGE), "256, which does not fit uint8"),
        (lambda: augment.RandomCrop(8, fill=(1, 2))(IMAGE), "2 values.*takes 1 or 3"),
        (lambda: augment.RandomCrop(8, fill=(1, 2, 3))(IMAGE, MASK), "mask's fill.*each its own"),
        (lambda: augment.RandomCrop(8, fill={"mask": 1}), "keys of fill"),
        (lambda: augment.RandomCrop(8, fill="white"), "fill must be a number, got 'white'"),
        (lambda: augment.RandomResizedCrop(8, scale=(1, 0.5)), r"scale must be \(least, most\)"),
        (lambda: augment.RandomResizedCrop(8, ratio=(0, 1)), "ratio must be above 0"),
        (lambda: augment.Resize((8, 8), max_size=9), "max_size needs"),
        (lambda: augment.Resize(8, max_size=7), "max_size must be at least 8"),
        (lambda: augment.RandomHorizontalFlip(50), "p must be from 0 to 1"),
        (lambda: augment.RandomHorizontalFlip(IMAGE), "p must be a number"),
        (lambda: augment.RandomRotation(-10), "degrees must be from 0"),
        (lambda: augment.RandomRotation(np.inf), "degrees must be finite"),
        (lambda: augment.RandomRotation(10, "bicubic"), "interpolation must be one of"),
        (lambda: augment.RandomRotation(10, expand=True, center=(0, 0)), "center has no effect"),
        (lambda: augment.RandomAffine(0, translate=(4, 4)), "translate must be from 0 to 1"),
        (lambda: augment.ColorJitter(hue=0.6), "hue must be from 0 to 0.5"),
        (lambda: augment.ColorJitter((-1, 1)), "brightness must be from 0"),
        (lambda: PAINTS[0](IMAGE * 1.0), "from 0 to 1, but this one is from 0 to 255"),
        (lambda: PAINTS[0](IMAGE / 127.5 - 1), "from -1 to 1"),
        (lambda: PAINTS[0](IMAGE.astype(np.int64)), "which value of int64 is white"),
        (lambda: PAINTS[0](IMAGE[:2]), "1, 3 or 4 channels"),
        (lambda: augment.RandomErasing(value="noise"), "'random'"),
        (lambda: augment.Compose(FLIP), "expected a list"),
        (lambda: augment.Compose([augment.RandomHorizontalFlip]), "but got <class"),
        (lambda: augment.Compose([FOREIGN()]), "Normalize is torchvision's"),
        (lambda: augment.Compose([lambda x: (x[0], x[1])])(IMAGE, 1), "given the image alone"),
        (lambda: augment.Compose([lambda x: x[:, 1:]])(IMAGE, MASK), "changed an image's height"),
        (lambda: augment.RandomChoice([]), "no transform"),
        (lambda: augment.RandomChoice([FLIP, FLIP], [1]), "p must be 2 numbers"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(singe.SingeError, match=message):
        call()
