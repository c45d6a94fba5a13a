"""The outputs of made-up detectors, in the layouts that real ones have."""

import numpy as np
from nets import floats

OBJECTS, ROWS, CLASSES, SIDE = 4, 12, 5, 640.0


def scene(rng, objects=OBJECTS, side=1.0):
    """Rows of corners, score and class. No two boxes overlap."""
    corners = np.stack([rng.permutation(ROWS), rng.permutation(ROWS)], -1) + rng.uniform(0, 0.1, (ROWS, 2))
    boxes = side * np.hstack([corners, corners + rng.uniform(0.6, 0.9, (ROWS, 2))]) / ROWS
    scores = np.where(np.arange(ROWS) < objects, rng.uniform(0.5, 0.9, ROWS), rng.uniform(0, 0.1, ROWS))
    return np.column_stack([boxes, scores, rng.integers(0, CLASSES, ROWS)])[None]


def _candidates(rng, rows):
    """Each row's centre and size in the unit square, and a logit for each class. The first rows are objects."""
    boxes = np.hstack([rng.uniform(0.2, 0.8, (rows, 2)), rng.uniform(0.05, 0.3, (rows, 2))])
    logits = rng.normal(-5, 1, (rows, CLASSES))
    logits[np.arange(OBJECTS), rng.integers(0, CLASSES, OBJECTS)] = rng.uniform(1, 3, OBJECTS)
    return np.hstack([boxes, logits])[None]


def _drawn(net, rows):
    x = net.input((1, rows, 4 + CLASSES), draw=lambda rng, _: _candidates(rng, rows))
    return net.Split(x, [4, CLASSES], axis=2, outputs=2)


def queries(net, no_object=True):
    """As DETR gives them: logits whose last class is no object, or else a sigmoid's, and boxes."""
    boxes, logits = _drawn(net, 40)
    if no_object:
        logits = net.Add(net.MatMul(logits, floats(np.eye(CLASSES, CLASSES + 1))), 2.0)
    return logits, boxes


def dense_rows(net, objectness=False):
    """As YOLO gives them: [image, box and scores, anchor], or with an objectness [image, anchor, box and scores]."""
    boxes, logits = _drawn(net, 200)
    if objectness:
        scores = net.Sigmoid(net.ReduceMax(logits, [2])), net.Softmax(logits)
        return net.Concat(net.Mul(boxes, SIDE), *scores, axis=2)
    return net.Transpose(net.Concat(net.Mul(boxes, SIDE), net.Sigmoid(logits), axis=2), perm=[0, 2, 1])
