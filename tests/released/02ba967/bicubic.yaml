version: 1
source:
  image_folder: {root: data/folder}
ops:
- random_resized_crop:
    size: [20, 90]
    scale: [0.08, 1.0]
    ratio: [0.75, 1.3333333333333333]
    interpolation: bicubic
