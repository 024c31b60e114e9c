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
- map:
    function: users_code:invert
    ragged: []
- center_crop: {size: 11}
