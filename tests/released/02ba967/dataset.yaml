version: 1
source:
  dataset:
    size: 5
    factory: users_code:pictures
    ragged: []
ops:
- random_resized_crop:
    size: 24
    scale: [0.08, 1.0]
    ratio: [0.75, 1.3333333333333333]
    interpolation: bilinear
- random_flip: {p: 0.5}
