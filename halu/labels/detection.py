"""Ground truth for photos without annotations, from an object detector."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from halu.errors import HaluError
from halu.labels.rules import DEFAULT_OBJECT_DETECTOR
from halu.labels.vocabulary import Vocabulary

DEFAULT_THRESHOLD = 0.7

# Detectors' spellings that are not among CHAIR's words.
_SPELLINGS = {"aeroplane": "airplane", "tvmonitor": "tv", "tv/monitor": "tv", "hair dryer": "hair drier"}

# Ids that COCO reserved and never annotated. Some checkpoints name them, but have never seen one.
_COCO_UNUSED = {
    12: "street sign",
    26: "hat",
    29: "shoe",
    30: "eye glasses",
    45: "plate",
    66: "mirror",
    68: "window",
    69: "desk",
    71: "door",
    83: "blender",
}

# One cell of the usual backbone's last feature map.
_SMALLEST_EDGE = 32


class ObjectFinder:
    """Any transformers object detector. A category is present if one box of it reaches `threshold`.

    Small photos keep their size unless `upscale` is set, which costs about ten times as much at 384 px.
    """

    def __init__(
        self,
        name: str = DEFAULT_OBJECT_DETECTOR,
        threshold: float = DEFAULT_THRESHOLD,
        device: str = "cpu",
        upscale: bool = False,
    ) -> None:
        if not 0 < threshold < 1:
            raise HaluError(f"The object detector's threshold must be between 0 and 1, not {threshold}.")
        self.name, self.threshold, self.upscale = name, threshold, upscale
        try:
            self._model = AutoModelForObjectDetection.from_pretrained(name, trust_remote_code=False)
            self._processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            cause = str(error).strip().splitlines()[0]
            raise HaluError(f"Cannot load {name!r} as an object detector: {cause}") from error
        self._model.to(device, torch.float32).eval()
        labels = self._model.config.id2label
        unused = _COCO_UNUSED if _COCO_UNUSED.items() <= labels.items() else {}
        self._labels = {index: label for index, label in labels.items() if index not in unused and label != "N/A"}

    def categories(self, vocabulary: Vocabulary) -> tuple[str, ...]:
        """The categories that it can see at all. It says nothing about the others."""
        visible = set(self._categories_by_id(vocabulary).values())
        return tuple(category for category in vocabulary.categories if category in visible)

    def find(self, images: Sequence[Image.Image], vocabulary: Vocabulary) -> list[tuple[str, ...]]:
        """The sorted categories in each image."""
        return [
            tuple(sorted(category for category, score in scores.items() if score >= self.threshold))
            for scores in self.scores(images, vocabulary)
        ]

    def scores(self, images: Sequence[Image.Image], vocabulary: Vocabulary) -> list[dict[str, float]]:
        """For each image, the score of the best box of each category that has one."""
        categories = self._categories_by_id(vocabulary)
        if not categories:
            raise HaluError(f"The object detector {self.name!r} knows none of the vocabulary's categories.")
        # One image a pass: padding to a batch's size changes what the convolutions see at the edges.
        # Boxes come best last, so the best of a category is the one that stays.
        return [
            {categories[label]: score for score, label in sorted(self._boxes(image)) if label in categories}
            for image in images
        ]

    def _categories_by_id(self, vocabulary: Vocabulary) -> dict[int, str]:
        return {
            index: category
            for index, label in self._labels.items()
            if (category := vocabulary.get(label) or vocabulary.get(_SPELLINGS.get(label.lower(), label)))
        }

    @torch.inference_mode()
    def _boxes(self, image: Image.Image) -> list[tuple[float, int]]:
        # Scaling would leave a sliver no pixel wide, so it is padded.
        least = max(image.size) // _SMALLEST_EDGE
        image = image.convert("RGB").crop((0, 0, max(image.width, least), max(image.height, least)))
        inputs = self._processor(images=image, size=self._size(image), return_tensors="pt")
        outputs = self._model(**inputs.to(self._model.device))
        boxes = self._processor.post_process_object_detection(outputs, threshold=0.0)[0]
        return list(zip(boxes["scores"].tolist(), boxes["labels"].tolist(), strict=True))

    def _size(self, image: Image.Image) -> dict[str, Any]:
        size = {key: value for key, value in dict(self._processor.size).items() if value is not None}
        if "shortest_edge" in size and not self.upscale:
            size["shortest_edge"] = min(size["shortest_edge"], max(min(image.size), _SMALLEST_EDGE))
        return size
