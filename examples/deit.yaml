# DeiT's training transforms. Set `root` to a folder with a subfolder for each class.
version: 1
source:
  image_folder: {root: ../../shared/data/photos}
ops:
  - random_resized_crop: {size: 224, interpolation: bicubic}
  - random_flip
  - rand_augment: {num_ops: 2, magnitude: 9, interpolation: bilinear, fill: [124, 116, 104]}
  - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  - random_erasing: {p: 0.25, value: random}
