version: 1
source:
  image_folder: {root: data/folder}
ops:
- random_flip: {p: 0.5}
- views:
    views:
      a:
      - random_resized_crop:
          size: 24
          scale: [0.08, 1.0]
          ratio: [0.75, 1.3333333333333333]
          interpolation: bilinear
      - random_flip: {p: 0.5}
      b:
      - center_crop: {size: 9}
