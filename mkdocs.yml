site_name: fastirl
site_description: Recover the reward behind observed decisions, with honest error bars
use_directory_urls: false # so that the built pages also open from a directory

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.tabs, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            # A docstring may describe the keys of **options, and types are told in words.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            filters: # private names, and the hooks through which estimators reach a family
              - "!^_"
              - "!^compute_(?!elasticities|select_link_|skim|turn_flows)"
              - "!^(build|format|get|analyze|assess|check|refine|list|iter|make|require)_"
              - "!^(partition_loss|split_episodes|map_models|unify_bases|inherit_options|combine)$"
              - "!^(with_(observed|data|discount_feature|reward|step|model|start|default|weights)|without_lookahead)"
              - "!^(from_definition|process|tags|missing_message|is_adaptive|count_choices|compact)$"
              - "!^(prepare_episodes|map_policies|default_profiles|joint_fit)$"
              - "!^(fill_first_link_given|from_estimate|adopt_basis)$" # Tabular lists the last
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home:
      - index.md
      - getting-started.md
      - economists.md
      - transport.md
      - learning.md
  - Tutorials:
      - tutorials/bus.md
      - tutorials/careers.md
      - tutorials/mice.md
      - tutorials/town.md
      - tutorials/cartpole.md
  - Guide:
      - Data:
          - files.md
          - formulas.md
          - conventions.md
          - other-libraries.md
      - Models:
          - tabular.md
          - estimated-transitions.md
          - static-choice.md
          - latent-types.md
          - road-networks.md
          - route-models.md
          - model-free.md
          - continuous.md
          - linear-quadratic.md
          - sampled.md
          - neural.md
      - Inference:
          - estimation.md
          - checks.md
          - results.md
      - Operation:
          - command-line.md
          - saving.md
          - scaling-out.md
          - limits.md
  - Reference:
      - reference/models.md
      - reference/demonstrations.md
      - reference/fitting.md
      - reference/results.md
      - reference/neural.md
      - reference/theory.md
      - reference/datasets.md
  - Background:
      - methods.md
      - theory.md
      - experiments.md
      - benchmarks.md
      - architecture.md
