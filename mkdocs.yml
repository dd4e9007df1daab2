site_name: jaxgate
site_description: Gated ResNet layers for Flax, and fair trials of whether a change helps
use_directory_urls: false  # so that the built site also opens from a folder
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another site

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Fair trials:
      - studies.md
      - scripts.md
      - tables.md
      - verdicts.md
      - reports.md
      - parts.md
      - workers.md
  - Networks:
      - layers.md
      - nnx.md
      - sequences.md
      - training.md
      - own-loop.md
      - data.md
      - devices.md
      - pretrained.md
      - pictures.md
  - Measurements:
      - findings.md
      - papers.md
      - performance.md
  - Reference:
      - reference/index.md
      - reference/config.md
      - reference/layers.md
      - reference/nnx.md
      - reference/models.md
      - reference/study.md
      - reference/stats.md
      - reference/report.md
      - reference/training.md
      - reference/runs.md
      - reference/data.md
      - reference/probes.md
      - reference/interop.md
      - reference/testing.md
      - formats.md
      - architecture.md

exclude_docs: |
  *.py
  __pycache__/
hooks:
  - docs/repository_links.py
validation:
  anchors: warn

markdown_extensions:
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/doctest_blocks.py]
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            members_order: source
            show_root_heading: true
            show_source: false
