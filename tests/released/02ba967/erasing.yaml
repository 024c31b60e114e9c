version: 1
source:
  image_folder: {root: data/folder}
ops:
- random_resized_crop:
    size: 24
    scale: [0.08, 1.0]
    ratio: [0.75, 1.3333333333333333]
    interpolation: bilinear
- random_flip: {p: 0.5}
- normalize: {mean: 0.5, std: 0.5, dtype: float32, layout: CHW}
- random_erasing:
    p: 0.8
    scale: [0.02, 0.33]
    ratio: [0.3, 3.3]
    value: 0
