version: 1
source:
  image_folder: {root: data/folder}
ops:
- resize: {size: 20, max_size: 25, interpolation: bilinear}
- pad: {multiple: 8, fill: 9}
- random_flip: {p: 0.5}
