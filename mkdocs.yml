site_name: Feedline
site_dir: build/site
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [pymdownx.superfences, pymdownx.highlight]
hooks: [docs/hooks.py]
exclude_docs: hooks.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [client]
          options:
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Feedline: index.md
  - Guides: [classify.md, detect.md, yolo.md, diffusion.md, text.md, pretrain.md, chat.md, speech.md, video.md, recordings.md, terabytes.md, team.md]
  - Data: [data.md, stores.md, tables.md, fields.md, choosing.md, samplers.md, recipes.md, own-code.md]
  - Training: [frameworks.md, ranks.md, guarantees.md, gpu.md, speed.md]
  - Running a service: [service.md, sharing.md, operations.md, kubernetes.md, ray.md]
  - Moving to Feedline: [from-torch.md, from-gluon.md, from-dali.md]
  - Reference: [api/loader.md, api/sources.md, api/ops.md, api/frameworks.md, api/ray.md, reference.md, CHANGELOG.md]
  - About: [performance.md, architecture.md, extending.md]
