site_name: torchrl-ec
docs_dir: docs
theme: readthedocs
nav:
  - index.md
  - tutorial.md
  - example.md
  - method.md
  - recipes.md
  - wrappers.md
  - extending.md
  - troubleshooting.md
  - tasks.md
  - results.md
  - claims.md
  - benchmark.md
  - performance.md
  - api.md
  - contributing.md
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
