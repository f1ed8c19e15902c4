site_name: torchferry
site_description: Run any PyTorch model over any data, on any device.

nav:
  - Home: index.md
  - Data:
      - Moving: moving.md
      - Batches: batches.md
      - Tables: tables.md
      - Images and sound: images-and-sound.md
      - Devices: devices.md
  - Inference:
      - Predicting: predicting.md
      - Files to a table: files-to-a-table.md
      - The command: command.md
      - Large results: large-results.md
      - Optimizing: optimizing.md
  - Training:
      - Training: training.md
      - Callbacks: callbacks.md
      - Checkpoints: checkpoints.md
      - Distributed: distributed.md
  - Tools:
      - Typed tensors: typed.md
      - Plotting: plotting.md
      - Helpers: helpers.md
      - Parallel: parallel.md
      - Array files: array-files.md
  - Reference:
      - Examples: examples.md
      - Migrating: migrating.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
      - API: api.md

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
