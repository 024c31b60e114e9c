# The README's picture: python examples/make_data.py scenes; feedline preview examples/scenes.yaml -n 6
version: 1
source:
  coco: {annotations: ../data/scenes/instances.json, images: ../data/scenes/images}
ops:
  - random_resized_crop: {size: [150, 256], scale: [0.6, 1]}
  - random_flip
  - color_jitter: {brightness: 0.2, hue: 0.1}
