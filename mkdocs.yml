site_name: probgraph
site_description: Probabilistic modelling and scientific computing on a symbolic graph
use_directory_urls: false # so that the pages also open from a folder
hooks: [tools/mkdocs_hooks.py]

theme:
  name: material
  font: false # web fonts would be fetched from another site
  features: [content.code.copy, navigation.footer, navigation.prune]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: { permalink: true }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /repository/

nav:
  - Contents: index.md
  - The graph:
      - graph.md
      - graph/solvers.md
      - graph/pytensor.md
  - Scan: scan.md
  - Distributions:
      - distributions.md
      - distributions/multivariate.md
      - distributions/bijectors.md
      - distributions/derived.md
  - Models:
      - models.md
      - models/prediction.md
      - models/checking.md
      - models/forecasts.md
      - models/renewal.md
      - models/epidemics.md
      - models/stochastic-epidemics.md
      - models/state-space.md
      - models/regression.md
      - models/gaussian-processes.md
      - models/maps.md
      - models/rl.md
      - models/attention.md
      - models/transformers.md
      - models/training.md
  - Recipes:
      - recipes.md
      - recipes/mixed-model.md
      - recipes/smooth.md
      - recipes/map.md
      - recipes/survival.md
      - recipes/ordinal.md
      - recipes/seasonal.md
      - recipes/treatment.md
  - Inference:
      - inference.md
      - inference/modes.md
      - inference/speed.md
      - inference/effects.md
      - inference/many-chains.md
      - inference/checkpoints.md
      - inference/tempering.md
      - inference/nested.md
      - inference/nested-method.md
      - inference/particles.md
      - inference/calibration.md
      - inference/numpyro.md
  - Experiments:
      - experiments.md
      - experiments/forecasts.md
      - experiments/tables.md
      - experiments/report.md
  - Scaling:
      - scaling.md
      - scaling/hosts.md
  - Gallery: gallery.md
  - Benchmarks:
      - benchmarks.md
      - benchmarks/nuts.md
      - benchmarks/hard.md
      - benchmarks/nested.md
      - benchmarks/modes.md
      - benchmarks/epidemics.md
      - benchmarks/forecasts.md
      - benchmarks/graph.md
      - benchmarks/scaling.md
      - benchmarks/gpu.md
  - Architecture:
      - architecture.md
      - compatibility.md
  - Reference: # the hook adds a page for each public module
      - reference.md
