version: 1
source:
  image_folder: {root: data/folder}
ops:
- random_crop:
    size: 30
    padding: 4
    pad_if_needed: true
    fill: [1, 2, 3]
- random_zoom_out:
    fill: 0
    side_range: [1.0, 4.0]
    p: 0.5
- resize: {size: 16, interpolation: bilinear}
