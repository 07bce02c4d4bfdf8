site_name: t5x_like
strict: true
hooks: [docs/site_files.py]
use_directory_urls: false
theme: {name: readthedocs, highlightjs: false, navigation_depth: 2}
markdown_extensions: [tables, fenced_code, {toc: {permalink: true}}]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
not_in_nav: |
  /experiments/*/cpu/
  /experiments/wang2022/overnight/
nav:
  - Start:
      - Overview: README.md
      - docs/install.md
      - docs/tutorial.md
      - docs/glossary.md
  - Compare models: [docs/compare.md, docs/data.md, docs/training.md, docs/sweeps.md, docs/uses.md, docs/report.md, docs/statistics.md, docs/scaling.md]
  - Add your own:
      - Overview: docs/add-your-own/README.md
      - Objective: docs/add-your-own/objective.md
      - Mixer: docs/add-your-own/mixer.md
      - Feed-forward block: docs/add-your-own/feed-forward.md
      - Pretraining head: docs/add-your-own/pretraining-head.md
      - Optimizer: docs/add-your-own/optimizer.md
      - Schedule: docs/add-your-own/schedule.md
      - Loss: docs/add-your-own/loss.md
      - Metric: docs/add-your-own/metric.md
      - Kind of task: docs/add-your-own/task-kind.md
      - Callback: docs/add-your-own/callback.md
      - Model family: docs/add-your-own/model-family.md
  - Use a model:
      - docs/library.md
      - docs/inference.md
      - docs/evaluation.md
      - docs/harness.md
      - docs/finetuning.md
      - docs/adaptation.md
      - docs/multitask.md
      - docs/export.md
  - Train at scale:
      - docs/large-models.md
      - docs/planning.md
      - docs/accelerators.md
      - docs/hosts.md
      - docs/launch.md
      - docs/checkpointing.md
      - docs/performance.md
  - What ships: [docs/models.md, docs/t5x.md, docs/objectives.md, docs/mixers.md, docs/experts.md]
  - Reference: [docs/reference/api.md, docs/reference/commands.md, docs/reference/config.md, docs/figures.md]
  - Studies:
      - Overview: experiments/README.md
      - experiments/wang2022/README.md
      - experiments/wang2022/paper.md
      - experiments/scaling/README.md
      - experiments/bart_ablation/README.md
      - experiments/modern/README.md
      - experiments/objectives/README.md
      - experiments/more_mixers/README.md
      - experiments/reversal/README.md
      - experiments/recall/README.md
  - Develop: [docs/architecture.md, CONTRIBUTING.md]
