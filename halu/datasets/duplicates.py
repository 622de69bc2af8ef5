"""Finding the copies among pictures, so that a picture and its copy never lie on two sides of a split."""

import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

HASH_SIDE, THUMBNAIL_SIDE, WORKING_SIDE = 16, 6, 256
SIGNATURE = np.dtype([("hash", "<u8", HASH_SIDE**2 // 64), ("drift", "<u2"), ("colours", "u1", 3 * THUMBNAIL_SIDE**2)])
# Copies of a photo differ in up to 16 of the hash's 256 bits, two pages of one form in over 30, two photos in over 90.
MAX_HASH_BITS = 20
# The root mean square difference between thumbnails, in levels of 255. Two photos differ by 20 or more.
MAX_COLOUR_DISTANCE = 14
MAX_BRIGHTNESS_DISTANCE = 6


def picture_signature(picture: "Image") -> bytes:
    """Return what `merge_copies` compares: a perceptual hash, how unstable that hash is, and a tiny thumbnail."""
    import imagehash
    from PIL import Image

    small = picture.copy()
    small.thumbnail((WORKING_SIDE, WORKING_SIDE))
    # In flat artwork many of the hash's bits are rounding noise. A trial re-encoding shows how many.
    small.reduce(2 if min(small.size) > 1 else 1).save(encoded := io.BytesIO(), "JPEG")
    own, reencoded = (imagehash.phash(each, HASH_SIDE) for each in (small, Image.open(encoded)))
    colours = np.asarray(small.resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR)).ravel()
    return np.array((np.packbits(own.hash).view("<u8"), own - reencoded, colours), SIGNATURE).tobytes()


def find_copies(signatures: Sequence[bytes]) -> np.ndarray:
    """Return a number for each signature. A picture and its resized or re-encoded copies get the same number."""
    from scipy.cluster.hierarchy import DisjointSet

    distinct, distinct_of_N = np.unique(np.frombuffer(b"".join(signatures), f"V{SIGNATURE.itemsize}"), False, True)
    # In order of brightness, a picture need only be compared with its near neighbours.
    brightness_P = distinct.view(SIGNATURE)["colours"].mean(1)
    order_P = np.argsort(brightness_P)
    hashes_PW, drift_P, colours_PC = (distinct.view(SIGNATURE)[name][order_P] for name in SIGNATURE.names or ())
    ends_P = np.searchsorted(brightness_P[order_P], brightness_P[order_P] + MAX_BRIGHTNESS_DISTANCE, "right")
    same = DisjointSet(range(len(distinct)))
    for at, end in enumerate(ends_P):
        bits_K = np.bitwise_count(hashes_PW[at + 1 : end] ^ hashes_PW[at]).sum(1)
        allowed_K = np.maximum(MAX_HASH_BITS, 2 * np.maximum(drift_P[at + 1 : end], drift_P[at]))
        near_K = at + 1 + np.flatnonzero(bits_K <= allowed_K)
        squares_K = np.mean((colours_PC[near_K] - colours_PC[at].astype(float)) ** 2, axis=1)
        for other in near_K[squares_K <= MAX_COLOUR_DISTANCE**2]:
            same.merge(int(order_P[at]), int(order_P[other]))
    return np.array([same[number] for number in range(len(distinct))], int)[distinct_of_N]


def merge_copies(groups: Sequence[str], signatures: Sequence[bytes]) -> Mapping[str, str]:
    """Join the groups that hold copies of one picture, and return the new name of each group that was renamed.

    Args:
        groups: The group of each example that has a picture.
        signatures: The `picture_signature` of each of those examples.

    Joined groups take their shortest name, so adding `IMG_1 (1).jpg` leaves `IMG_1.jpg` on its side of the split.
    """
    from scipy.cluster.hierarchy import DisjointSet

    joined, first_group = DisjointSet(groups), dict[int, str]()
    for group, picture in zip(groups, find_copies(signatures).tolist(), strict=True):
        joined.merge(first_group.setdefault(picture, group), group)
    renamed: dict[str, str] = {}
    for members in joined.subsets():
        kept, *others = sorted(members, key=lambda name: (len(name), name))
        renamed |= dict.fromkeys(others, kept)
    return renamed
