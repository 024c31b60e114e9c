version: 1
source:
  image_folder: {root: data/folder}
ops:
- crop: {x: 17, y: 9, width: 31, height: 30}
- normalize: {mean: 0.5, std: 0.3, dtype: float16, layout: HWC}
