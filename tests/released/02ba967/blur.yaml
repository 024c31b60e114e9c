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
- random_apply:
    ops:
    - gaussian_blur:
        kernel_size: [7, 3]
        sigma: [0.1, 2.0]
    p: 0.7
