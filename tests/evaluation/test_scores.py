import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchmetrics.functional.classification import multiclass_jaccard_index

from gkd_offline.data.kinds import kinds
from gkd_offline.data.meanings import make_labels
from gkd_offline.evaluation.bands import best_class, labels_at
from gkd_offline.evaluation.metrics import Confusion
from gkd_offline.evaluation.windows import Mosaic, window_starts
from tests.helpers import save_image

SIZES = st.tuples(st.integers(1, 40), st.integers(1, 40))


@given(st.lists(SIZES, min_size=1, max_size=3), SIZES | st.none(), st.booleans(), st.integers(3, 8))
def test_strips_give_what_whole_score_maps_would(scales, size, flip, stride):
    torch.manual_seed(0)
    images, size, bias = [torch.randn(3, *scale) for scale in scales], size or scales[0], torch.randn(3, 8, 8)

    def model(pixels):
        return F.pad(pixels, (0, 8 - pixels.shape[2], 0, 8 - pixels.shape[1])) + bias

    total = 0
    for image in images:
        for mirror in [[], [2]][: 1 + flip]:
            _, height, width = image.shape
            scores, cover = torch.zeros(2, 3, height + 8, width + 8)
            for top in window_starts(height, 8, stride):
                for left in window_starts(width, 8, stride):
                    scores[:, top : top + 8, left : left + 8] += model(
                        image.flip(mirror)[:, top : top + 8, left : left + 8]
                    )
                    cover[:, top : top + 8, left : left + 8] += 1
            total = total + F.interpolate((scores / cover)[None, :, :height, :width], size, mode="bilinear")[0].flip(
                mirror
            )
    mosaic = Mosaic(images, flip, size[::-1], best_class, 8, stride)
    finished = [mosaic.add(window, model(pixels)) for window, pixels in mosaic.windows()]
    assert finished == [False] * (len(finished) - 1) + [True]
    chosen = total.gather(0, torch.from_numpy(mosaic.result).long()[None])[0]
    torch.testing.assert_close(chosen, total.amax(0), atol=1e-3, rtol=0)


@given(SIZES, SIZES, st.sampled_from([2, 19, 255]))
def test_labels_at_any_size_are_those_of_torchs_resize(coarse, size, classes):
    scores = torch.randn(classes, *coarse, generator=torch.Generator().manual_seed(0))
    resized = F.interpolate(scores[None], size, mode="bilinear")[0]
    chosen = resized.gather(0, torch.from_numpy(labels_at(scores, size[::-1])).long()[None])[0]
    torch.testing.assert_close(chosen, resized.amax(0), atol=1e-4, rtol=0)
    assert np.array_equal(best_class(scores.round()), scores.round().argmax(0))  # Ties go to the first.


def test_the_papers_windows():
    assert window_starts(1024, 512, 341) == [0, 341, 512]


def test_iou_equals_torchmetrics_and_cityscapesscripts(tmp_path):
    from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as official
    from cityscapesscripts.helpers.labels import id2label, trainId2label

    street, label_map = make_labels(kinds()["cityscapes"][0], {}, lenient=False)
    assert all(label_map.values[number] == id2label[number].trainId for number in range(34))
    assert [(trainId2label[i].name, trainId2label[i].color) for i in range(19)] == list(
        zip(street.names, street.colours, strict=True)
    )
    rng, confusion, pairs, files = np.random.default_rng(0), Confusion(street.names), [], []
    for number in range(3):
        truth = save_image(tmp_path / f"{number}_labelIds.png", rng.integers(0, 31, (40, 50), dtype=np.uint8))
        labels = label_map.read(truth)
        predicted = np.where(
            (rng.random(labels.shape) < 0.6) & (labels != 255), labels, rng.integers(0, 17, labels.shape)
        ).astype(np.uint8)
        confusion.add(predicted, labels)
        pairs.append((predicted, labels))
        ids = np.array([trainId2label[index].id for index in range(19)], np.uint8)[predicted]
        files.append((str(save_image(tmp_path / f"{number}.png", Image.fromarray(ids))), str(truth)))
    scores = confusion.scores()
    assert scores["iou"]["bicycle"] is None
    assert scores["miou"] == pytest.approx(
        100 * float(multiclass_jaccard_index(*torch.tensor(np.array(pairs)).unbind(1), 19, ignore_index=255))
    )
    official.args.evalInstLevelScore = False
    matrix = official.generateMatrix(official.args)
    for predicted, truth in files:
        np.add.at(matrix, (np.asarray(Image.open(truth)), np.asarray(Image.open(predicted))), 1)
    for index, iou in enumerate(scores["iou"].values()):
        wanted = 100 * official.getIouScoreForLabel(trainId2label[index].id, matrix, official.args)
        assert (np.nan if iou is None else iou) == pytest.approx(wanted, nan_ok=True)
