site_name: SILVA
site_description: Deep equilibrium models for PyTorch
strict: true
use_directory_urls: false # So that the pages also open straight from disk.
hooks: [docs/hooks.py]
exclude_docs: |
  /hooks.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
extra_css: [site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 2

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            docstring_options:
              # Arguments that belong together share an entry.
              warn_unknown_params: false
              warn_missing_types: false
            line_length: 100
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - A first model: first-model.md
  - Wrapping your own module: own-module.md
  - Training any module: training.md
  - Looped models: looped.md
  - Roots, minima and programs: roots.md
  - Your own data: own-data.md
  - Examples:
      - Sudoku: examples/sudoku.md
      - A looped transformer: examples/looped_text.md
      - Deblurring: examples/deblurring.md
      - A force field: examples/force_field.md
  - Families:
      - Choosing a family: families.md
      - Vectors:
          - Monotone: families/monotone.md
          - Non-Euclidean: families/non-euclidean.md
          - Positive-concave: families/positive-concave.md
          - SILVA layer: families/silva-layer.md
          - Delta: families/delta.md
      - Graphs:
          - Passing a graph: graphs.md
          - Infinite graph: families/infinite-graph.md
          - Multiscale graph: families/multiscale-graph.md
          - Implicit graph: families/implicit-graph.md
          - Monotone graph: families/monotone-graph.md
          - Physics-guided graph: families/physics-graph.md
          - Results: graph-results.md
      - Fields and images:
          - Fourier: families/fourier.md
          - Convolutional monotone: families/monotone-convolution.md
          - Image and multiscale: families/multiscale.md
          - Generative transformer: families/transformer.md
          - Diffusion: families/diffusion.md
          - Poisson: families/poisson.md
      - Sequences and sets:
          - Sequence: families/sequence.md
          - Distributional: families/distributional.md
      - Dynamics:
          - Physics-informed: families/physics-informed.md
          - Implicit DAE step: families/dae.md
          - Homotopy: families/homotopy.md
          - Adversarial residual: families/adversarial-residual.md
  - Solving:
      - Solvers: solvers.md
      - Compiling: compiling.md
      - Gradients: gradients.md
      - When a solve fails: failures.md
      - The rest of PyTorch: pytorch.md
      - Scaling: scaling.md
  - Runs:
      - The command line: command-line.md
      - Reports: reports.md
  - Labs:
      - Overview: labs.md
      - Fourier: labs/fourier.md
      - Graph transport: labs/graph-transport.md
      - Homotopy: labs/homotopy.md
      - Distributional: labs/distributional.md
      - Monotone graph: labs/monotone-graph.md
      - Transformer: labs/transformer.md
      - Poisson: labs/poisson.md
      - Physics-informed and DAE: labs/physics-informed.md
      - Adversarial residual: labs/adversarial-residual.md
      - Structured families: labs/structured.md
      - Scaling: labs/scaling.md
  - Benchmarks: benchmarks.md
  - Moving from:
      - TorchDEQ: torchdeq.md
      - silva-networks: migrating.md
  - API reference:
      - Solvers: reference/solvers.md
      - Layers and families: reference/families.md
      - Operators: reference/operators.md
      - Diagnostics: reference/diagnostics.md
      - Saved runs: reference/tasks.md
      - Problems with exact answers: reference/datasets.md
      - Adversarial residual: reference/adversarial.md
  - Development:
      - Layout and checks: development.md
      - Adding a family: adding-a-family.md
