# DINO's two large and eight small views, from one decode. Set `root` to your folder of images.
version: 1
source:
  image_folder: {root: ../../shared/data/photos}
ops:
  - views:
      views:
        large0:
          - &large {random_resized_crop: {size: 224, scale: [0.4, 1.0], interpolation: bicubic}}
          - random_flip
          - &jitter
            random_apply:
              p: 0.8
              ops: [color_jitter: {brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1}]
          - &grey {random_grayscale: {p: 0.2}}
          - &blur {gaussian_blur: {kernel_size: 9}}
        large1:
          - *large
          - random_flip
          - *jitter
          - *grey
          - random_apply: {p: 0.1, ops: [*blur]}
          - random_solarize: {threshold: 128, p: 0.2}
        small0: &small
          - random_resized_crop: {size: 96, scale: [0.05, 0.4], interpolation: bicubic}
          - random_flip
          - *jitter
          - *grey
          - random_apply: {p: 0.5, ops: [*blur]}
        small1: *small
        small2: *small
        small3: *small
        small4: *small
        small5: *small
        small6: *small
        small7: *small
  - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
