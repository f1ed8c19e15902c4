site_name: torchferry
site_description: Run any PyTorch model over any data, on any device.

nav:
  - Home: index.md
  - Guides:
      - Score a table: guides/score-table.md
      - Ask a language model: guides/language-model.md
      - Search documents: guides/search-documents.md
      - Transcribe recordings: guides/transcribe.md
      - Label photos: guides/label-photos.md
      - Fine-tune and judge: guides/fine-tune.md
      - Keep results up to date: guides/up-to-date.md
      - Go faster: guides/faster.md
      - Use many devices: guides/many-devices.md
      - Train your own module: guides/own-module.md
  - Reference:
      - Inference:
          - The command: reference/command.md
          - Tasks: reference/tasks.md
          - Files: reference/files.md
          - Tables: reference/tables.md
          - Results on disk: reference/results.md
          - Predicting: reference/predicting.md
          - Optimizing: reference/optimizing.md
      - Training:
          - Fine-tuning: reference/fine-tuning.md
          - Training: reference/training.md
          - Callbacks: reference/callbacks.md
          - Checkpoints: reference/checkpoints.md
      - Data and devices:
          - Moving: reference/moving.md
          - Batches: reference/batches.md
          - Devices: reference/devices.md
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
