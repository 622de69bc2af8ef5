"""This module supplies ground truth for photos without annotations, from an object detector."""

from collections.abc import Sequence

import torch
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from halu.errors import HaluError
from halu.labels.rules.config import DEFAULT_OBJECT_DETECTOR
from halu.labels.vocabulary import Vocabulary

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
# A second view, mirrored and at this size, finds many of the objects that the first one misses.
_MIRRORED_EDGE = 480


class ObjectFinder:
    """An object finder scores how likely each category is to be in a photo, with any transformers detector.

    Each photo is seen twice: at its own size, up to the detector's, and mirrored with a short side of 480 px.
    """

    def __init__(self, name: str = DEFAULT_OBJECT_DETECTOR, device: str = "cpu") -> None:
        self.name = name
        try:
            self._model = AutoModelForObjectDetection.from_pretrained(name, trust_remote_code=False)
            self._processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            cause = str(error).strip().splitlines()[0]
            raise HaluError(
                f"halu cannot load {name!r} as an object detector. Check labels.object_detector: {cause}"
            ) from error
        self._model.to(device, torch.float32).eval()
        labels = self._model.config.id2label
        unused = _COCO_UNUSED if _COCO_UNUSED.items() <= labels.items() else {}
        self._labels = {index: label for index, label in labels.items() if index not in unused and label != "N/A"}

    def categories(self, vocabulary: Vocabulary) -> tuple[str, ...]:
        """Return the vocabulary's categories that the detector was trained on. It says nothing about the others."""
        visible = set(self._categories_by_id(vocabulary).values())
        return tuple(category for category in vocabulary.categories if category in visible)

    def scores(self, images: Sequence[Image.Image], vocabulary: Vocabulary) -> list[dict[str, float]]:
        """Return for each image the highest probability that any box gives each category, in either view.

        A box counts even for a category that is not its likeliest, since only a category that no box hints at is
        surely absent.
        """
        categories = self._categories_by_id(vocabulary)
        if not categories:
            raise HaluError(
                f"The object detector {self.name!r} knows none of the vocabulary's categories. "
                "Change labels.object_detector or labels.vocabulary."
            )
        # One image a pass: padding to a batch's size changes what the convolutions see at the edges.
        # Labels come best last, so the best label of a category is the one that stays.
        ranked = (sorted((score, label) for label, score in enumerate(self._label_scores(image))) for image in images)
        return [{categories[label]: score for score, label in row if label in categories} for row in ranked]

    def _categories_by_id(self, vocabulary: Vocabulary) -> dict[int, str]:
        """Map each of the detector's label ids to its category, where the vocabulary has one."""
        return {
            index: category
            for index, label in self._labels.items()
            if (category := vocabulary.get(label) or vocabulary.get(_SPELLINGS.get(label.lower(), label)))
        }

    def _label_scores(self, image: Image.Image) -> list[float]:
        """Return each label's highest probability over all boxes, in the image and in its mirrored view."""
        # Scaling would leave a sliver no pixel wide, so it is padded.
        least = max(image.size) // _SMALLEST_EDGE
        image = image.convert("RGB").crop((0, 0, max(image.width, least), max(image.height, least)))
        own_QL = self._probabilities(image, max(min(image.size), _SMALLEST_EDGE))
        mirrored_QL = self._probabilities(ImageOps.mirror(image), _MIRRORED_EDGE)
        return torch.cat([own_QL, mirrored_QL]).amax(0).tolist()

    @torch.inference_mode()
    def _probabilities(self, image: Image.Image, edge: int) -> torch.Tensor:
        """Return each query's probability of each label. A detector that takes one fixed size ignores `edge`."""
        size = {key: value for key, value in dict(self._processor.size).items() if value is not None}
        if "shortest_edge" in size:
            size["shortest_edge"] = min(size["shortest_edge"], edge)
        inputs = self._processor(images=image, size=size, return_tensors="pt")
        logits_QL = self._model(**inputs.to(self._model.device)).logits[0]
        # DETR and YOLOS add a label for "no object". Later detectors score each label on its own.
        has_no_object = logits_QL.shape[-1] > self._model.config.num_labels
        return logits_QL.softmax(-1)[:, :-1] if has_no_object else logits_QL.sigmoid()
