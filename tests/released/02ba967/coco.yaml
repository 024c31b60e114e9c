version: 1
source:
  coco: {annotations: data/coco/instances.json,
    images: data/coco}
ops:
- random_zoom_out:
    fill: 0
    side_range: [1.0, 4.0]
    p: 0.5
- random_iou_crop:
    min_scale: 0.3
    max_scale: 1.0
    min_aspect_ratio: 0.5
    max_aspect_ratio: 2.0
    sampler_options: [0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0]
    trials: 40
- random_flip: {p: 0.5}
- resize:
    size: [30, 30]
    interpolation: bilinear
