site_name: sb3_recurrent
theme: readthedocs
nav:
  - Start: [index.md, migrating.md]
  - Guides:
      - guide.md
      - sac.md
      - environments.md
      - masks.md
      - vector.md
      - games.md
      - cloning.md
      - command.md
      - understanding.md
      - checkpoints.md
      - fine_tuning.md
      - deployment.md
      - scaling.md
      - troubleshooting.md
  - Concepts: [how_it_works.md, memories.md, auto.md, performance.md]
  - Extending: [extending.md, architecture.md]
  - Measurements: [benchmarks.md, ablations.md]
  - Reference: [arguments.md, algorithms.md, metrics.md, tasks.md, format.md, unsupported.md, reference.md]
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
