site_name: sb3_recurrent
theme: readthedocs
nav:
  - index.md
  - migrating.md
  - environments.md
  - memories.md
  - tasks.md
  - algorithms.md
  - checkpoints.md
  - command.md
  - deployment.md
  - understanding.md
  - scaling.md
  - performance.md
  - troubleshooting.md
  - architecture.md
  - reference.md
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_root_heading: true, show_root_full_path: false, show_source: false, show_bases: false, heading_level: 3}
