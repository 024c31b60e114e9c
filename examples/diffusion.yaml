# SDXL's buckets: python examples/make_data.py captions; feedline preview examples/diffusion.yaml
version: 1
source:
  filter:
    source:
      web_dataset: {pattern: ../data/captions/*.tar}
      declare: {txt: text, json: json}
    function: diffusion:scores_well
    fields: [json]
geometry: true
ops:
  - random_flip
  - resize_to_bucket:
      sizes: [[1024, 1024], [896, 1152], [1152, 896], [832, 1216], [1216, 832], [768, 1344], [1344, 768]]
      crop: random
  - normalize: {mean: 0.5, std: 0.5}
