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
- color_jitter:
    brightness: [0.6, 1.4]
    contrast: [0.6, 1.4]
    saturation: [0.6, 1.4]
    hue: [-0.2, 0.2]
- random_grayscale: {p: 0.3}
