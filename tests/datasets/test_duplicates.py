import io
import os
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from halu.datasets.duplicates import find_copies, merge_copies, picture_signature
from halu.datasets.scenes import compose


def scene(seed):
    return Image.open(io.BytesIO(compose(random.Random(seed))[0]))


def flat_artwork(seed):
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((128, 96), Image.Resampling.NEAREST)


def page_of_a_form(seed):
    chance, page = random.Random(seed), Image.new("RGB", (400, 520), "white")
    pen = ImageDraw.Draw(page)
    pen.rectangle((20, 20, 380, 60), "navy")
    for top in range(80, 500, 16):
        words = ("".join(chance.choices("abcdefghij", k=chance.randint(2, 8))) for _ in range(chance.randint(5, 11)))
        pen.text((20, top), " ".join(words), "black")
    return page


def photo(seed):
    if "HALU_TEST_DATA" not in os.environ:
        pytest.skip("needs HALU_TEST_DATA")
    return Image.open(sorted(Path(os.environ["HALU_TEST_DATA"], "coco/images").iterdir())[seed]).convert("RGB")


def copy_of(picture, scale, format, quality):
    picture.resize((int(picture.width * scale), int(picture.height * scale))).save(
        file := io.BytesIO(), format, quality=quality
    )
    return Image.open(file).convert("RGB")


@pytest.mark.parametrize("make", [scene, flat_artwork, page_of_a_form, photo])
def test_resized_and_reencoded_copies_are_found_and_other_pictures_are_not(make):
    originals = [make(seed) for seed in range(16)]
    ways = [(1, "PNG", 0), (1, "JPEG", 40), (0.5, "JPEG", 75), (1.7, "WEBP", 80)]
    pictures = [copy_of(picture, *way) for way in ways for picture in originals]
    found = find_copies([picture_signature(picture) for picture in pictures]).reshape(len(ways), -1)
    assert (found == found[0]).all() and len(set(found[0])) == len(originals)


def test_groups_that_share_a_picture_take_the_shortest_name():
    one, two, dot = (picture_signature(p) for p in (scene(1), scene(2), Image.new("RGB", (1, 1))))
    groups = ["IMG_1 (1).jpg", "IMG_1.jpg", "an album of three", "an album of three", "IMG_2.jpg", "alone"]
    renamed = merge_copies(groups, [one, one, one, two, two, dot])
    assert renamed == dict.fromkeys(["IMG_1 (1).jpg", "an album of three", "IMG_2.jpg"], "IMG_1.jpg")
