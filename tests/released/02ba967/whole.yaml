version: 1
source:
  image_folder: {root: data/folder}
ops: []
