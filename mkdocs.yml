site_name: torchferry
site_description: Run any PyTorch model over any data, on any device.

nav:
  - Home: index.md
  - Guides:
      - Score files: guides/score-files.md
      - Embed text: guides/embed-text.md
      - Make a model faster: guides/faster-model.md
      - Train: guides/train.md
      - Fine-tune: guides/fine-tune.md
      - Stop and resume: guides/resume.md
      - Many machines: guides/many-machines.md
      - Your own loop: guides/own-loop.md
  - Reference:
      - Data:
          - Moving: reference/moving.md
          - Batches: reference/batches.md
          - Files: reference/files.md
          - Tables: reference/tables.md
          - Images and sound: reference/images-and-sound.md
          - Devices: reference/devices.md
      - Inference:
          - Predicting: reference/predicting.md
          - Files to a table: reference/files-to-a-table.md
          - The command: reference/command.md
          - Tasks: reference/tasks.md
          - Large results: reference/large-results.md
          - Optimizing: reference/optimizing.md
      - Training:
          - Training: reference/training.md
          - Callbacks: reference/callbacks.md
          - Checkpoints: reference/checkpoints.md
          - Distributed: reference/distributed.md
      - Tools:
          - Typed tensors: reference/typed.md
          - Plotting: reference/plotting.md
          - Helpers: reference/helpers.md
          - Parallel: reference/parallel.md
          - Array files: reference/array-files.md
      - Benchmarks: reference/benchmarks.md
      - API: reference/api.md
  - More:
      - Examples: examples.md
      - Migrating: migrating.md
      - Architecture: architecture.md
      - Stored formats: formats.md

exclude_docs: "*.py"

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            extensions: [docs/fence_examples.py]
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            merge_init_into_class: true
            filters: ["!^_"]
