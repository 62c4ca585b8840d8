"""Detection post-processing."""

from typing import Any

from lanewise.testing._case import Case, call
from lanewise.testing._samples import numbers
from lanewise.testing._tolerances import SUMMED


def _case(kind: str, batch: int = 2, count: int = 40, **arguments: Any) -> Case:
    inputs = [numbers((batch, count, 5), kind), numbers((batch, count, 4), kind, seed=1)]
    arguments |= {"anchors": numbers((count, 4), low=0.2, high=1), "scales": (8, 16, 4, 8), "iou_threshold": 0.25}
    return call("detection_postprocess", inputs, SUMMED, max_detections=9, **arguments)


CASES = [
    _case("float32", background=True, classes_per_detection=2, score_threshold=3),
    _case("float16", detections_per_class=2),
    _case("quint8", background=True, detections_per_class=5),
    _case("qint8", count=3),
    _case("float32", batch=0),
    _case("float32", count=0, detections_per_class=1),
]
