version: 1
source:
  image_folder: {root: data/folder}
ops:
- resize: {size: 36, interpolation: bilinear}
- center_crop: {size: 32}
- normalize:
    mean: [0.4, 0.5, 0.6]
    std: 0.25
    dtype: float32
    layout: CHW
