version: 1
source:
  lib_svm: {path: data/a.svm}
ops: []
