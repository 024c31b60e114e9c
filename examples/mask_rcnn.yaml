# Large-scale jitter for Mask R-CNN. Set the two paths to your COCO file and its images.
version: 1
source:
  coco:
    annotations: ../../shared/data/coco/instances.json
    images: ../../shared/data/coco/images
    masks: true
    first_class: 1  # torchvision keeps 0 for the background.
ops:
  - scale_jitter: {target_size: 1024, scale_range: [0.1, 2.0]}
  - random_crop: {size: 1024, pad_if_needed: true, fill: [124, 116, 104]}
  - random_flip
