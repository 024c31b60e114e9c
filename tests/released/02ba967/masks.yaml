version: 1
source:
  image_masks: {images: data/images, masks: data/masks,
    ignore: 255, dtype: uint8}
ops:
- random_resized_crop:
    size: 24
    scale: [0.08, 1.0]
    ratio: [0.75, 1.3333333333333333]
    interpolation: bilinear
- random_flip: {p: 0.5}
