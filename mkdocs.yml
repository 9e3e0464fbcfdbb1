site_name: fedsim
site_description: Fast, repeatable federated learning on Flower, Ray and PyTorch

theme:
  name: material
  font: false # or every page would call a font server
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ['!^_', '!^model_config$']
            merge_init_into_class: true
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - how-to/install.md
  - Tutorials:
      - tutorials/researcher.md
      - tutorials/auditor.md
      - tutorials/edge.md
  - How to experiment:
      - how-to/running.md
      - how-to/training.md
      - how-to/sweeps.md
      - how-to/reports.md
      - how-to/notebooks.md
      - how-to/flower.md
      - how-to/ray.md
      - how-to/realistic-clients.md
      - how-to/test-sets.md
      - how-to/personalisation.md
      - how-to/game.md
      - how-to/predictions.md
  - How to use your own data, model or method:
      - how-to/own-data.md
      - how-to/arrays.md
      - how-to/datasets.md
      - how-to/own-model.md
      - how-to/pretrained.md
      - how-to/neural-odes.md
      - how-to/transformers.md
      - how-to/own-method.md
      - how-to/advanced-methods.md
      - how-to/feddf.md
      - how-to/fedproto.md
  - How to audit and protect privacy:
      - how-to/attacks.md
      - how-to/membership.md
      - how-to/lying-server.md
      - how-to/privacy.md
      - how-to/secure-aggregation.md
  - How to deploy:
      - how-to/deployment.md
      - how-to/images.md
      - how-to/operating.md
      - how-to/owning-a-device.md
      - how-to/server-without-data.md
  - Explanation:
      - explanation/admm.md
      - explanation/interaction.md
      - explanation/reproductions.md
      - explanation/performance.md
      - explanation/architecture.md
      - explanation/engine.md
      - explanation/kernels.md
  - Reference:
      - reference/scenario-keys.md
      - reference/baselines.md
      - reference/python.md
      - reference/run-folder.md
      - reference/limits.md
  - how-to/contributing.md
