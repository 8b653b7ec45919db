site_name: replay_trainer
site_dir: build/manual
strict: true
theme: readthedocs
hooks: [docs/_site.py]
exclude_docs: "*.py\n!recipes/*.py\n__pycache__"
not_in_nav: |
  model_cards/
  benchmarks/
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
markdown_extensions: [toc, tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_if_no_docstring: true
            merge_init_into_class: true
            heading_level: 3
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
nav:
  - README.md
  - Guides: [protect.md, check.md, repair.md, sequences.md, scale.md, methods.md]
  - concepts.md
  - Reference: [settings.md, data.md, trainers.md, techniques.md, measuring.md, reports.md, api.md]
  - The project: [benchmarks.md, changelog.md, CONTRIBUTING.md]
