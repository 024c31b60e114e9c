# YOLO's default training recipe at 640, for 300 epochs. Set the path to your data set's YAML file.
# As it stands, it reads what `python examples/make_data.py yolo` makes at the project's root.
version: 1
source:
  yolo: {yaml: ../data/yolo/data.yaml, split: train, masks: false}
ops:
  - random_apply:
      ops: [mosaic: {size: 640}]
      p: 1
      epochs: {stop: 290}
  - random_apply:
      ops: [letterbox: {size: 640}]
      p: 1
      epochs: {start: 290}
  - random_affine:
      degrees: 0
      translate: [0.1, 0.1]
      scale: [0.5, 1.5]
      interpolation: bilinear
      fill: 114
      size: 640
  - filter_boxes: {min_size: 2, min_visibility: 0.1, max_aspect_ratio: 100}
  - random_hsv: {h: 0.015, s: 0.7, v: 0.4}
  - random_flip
