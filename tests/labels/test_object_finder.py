import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from transformers import DetrConfig, DetrForObjectDetection, DetrImageProcessor, ResNetConfig, TimmBackboneConfig

from halu.errors import HaluError
from halu.labels.detection import ObjectFinder
from halu.labels.vocabulary import Vocabulary

COCO = Vocabulary.coco()
LABELS = ["N/A", "motorbike", "tvmonitor", "diningtable", "aeroplane", "Potted_Plant", "sofa", "unicorn"]
CATEGORIES = [None, "motorcycle", "tv", "dining table", "airplane", "potted plant", "couch", None]


def save_detector(folder, labels, backbone=None):
    torch.manual_seed(0)
    backbone = backbone or ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"])
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = DetrConfig(
        backbone_config=backbone,
        d_model=16,
        num_queries=12,
        init_std=0.5,
        id2label=dict(enumerate(labels)),
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
    )
    model = DetrForObjectDetection(config).eval()
    model.save_pretrained(folder)
    DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 128}).save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detr")
    return str(folder), save_detector(folder, LABELS)


@pytest.fixture(scope="module")
def images():
    noise = np.random.default_rng(0)
    shapes = [(40, 60), (64, 48), (50, 50), (33, 64)]
    return [Image.fromarray(noise.integers(64 * n + 64, size=(*s, 3), dtype=np.uint8)) for n, s in enumerate(shapes)]


def test_labels_go_through_the_vocabulary(detector):
    finder = ObjectFinder(detector[0])
    assert set(finder.categories(COCO)) == set(CATEGORIES) - {None}
    assert finder.categories(Vocabulary.parse("unicorn\ndragon\nN/A")) == ("unicorn",)
    with pytest.raises(HaluError, match="knows none"):
        finder.scores([], Vocabulary.parse("dragon"))


def test_a_score_is_the_best_that_any_query_gives_in_either_view(detector, images):
    folder, model = detector
    for image, scores in zip(images, ObjectFinder(folder).scores(images, COCO), strict=True):
        views = [
            DetrImageProcessor(do_resize=False)(images=image, return_tensors="pt"),
            DetrImageProcessor.from_pretrained(folder)(images=ImageOps.mirror(image), return_tensors="pt"),
        ]
        best = torch.cat([model(**view).logits[0] for view in views]).softmax(-1).amax(0).tolist()
        assert scores == pytest.approx({name: best[at] for at, name in enumerate(CATEGORIES) if name}, abs=1e-4)


def test_the_batch_changes_nothing(detector, images):
    finder = ObjectFinder(detector[0])
    odd = [Image.new("L", (1, 1)), Image.new("RGBA", (900, 3)), Image.new("CMYK", (3, 2000))]
    assert finder.scores(images + odd, COCO) == [finder.scores([image], COCO)[0] for image in images + odd]


def test_a_folder_without_a_detector(tmp_path):
    with pytest.raises(HaluError, match="as an object detector"):
        ObjectFinder(str(tmp_path))


def test_the_default_detectors_kind_of_backbone_is_installed(tmp_path, images):
    backbone = TimmBackboneConfig(backbone="test_resnet", out_indices=[4])
    save_detector(tmp_path, LABELS, backbone)
    assert len(ObjectFinder(str(tmp_path)).scores(images, COCO)) == len(images)
