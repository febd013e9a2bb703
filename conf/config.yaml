# In this order, so that a model can change the defaults above it, and a task all of them.
defaults:
  - experiment_schema
  - data: boarding_school
  - inference: nuts
  - model: ${default_model:${task},${data}} # seir, but pooled to forecast or backtest a file
  - task: fit
  - hosts: single
  - _self_

seed: 0
checkpoint: true
report: true # whether each fit writes report.html
drop_incomplete: true # whether newest counts that look incomplete are left out of a fit
resume: null # on the command line, the folder of a run or a sweep to go on with

hydra:
  job:
    name: probgraph
  # Microseconds keep apart runs that start in the same second.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  callbacks:
    hosts:
      _target_: probgraph.experiments.cli.hosts.HostsCallback
    sweep:
      _target_: probgraph.experiments.cli.sweeps.SweepCallback
  # Leave out what JAX and other libraries log at the level INFO.
  hydra_logging:
    loggers:
      jax:
        level: WARNING
  job_logging:
    root:
      level: WARNING
    formatters:
      brief:
        format: "%(levelname)s: %(message)s"
    handlers:
      console:
        formatter: brief
      file:
        encoding: utf-8
  help:
    header: |
      Fit, compare, forecast, backtest, simulate, calibrate or train, and write a run folder.

        probgraph                                  SEIR on the 1978 boarding-school outbreak
        probgraph model=sir inference.draws=2000   another model, more draws
        probgraph data=csv data.path=cases.csv data.population=763 data.kind=incidence
        probgraph model=formula "model.formula=y ~ x + (1 | group)" data.path=table.csv
        probgraph model=custom model.path=mine.py  your own model
        probgraph task=compare task.models=[sir,seir]
        probgraph task=forecast data=csv data.path=cases.csv data.kind=incidence task.days=28
        probgraph task=backtest data=csv data.path=cases.csv data.kind=incidence
        probgraph task=train                       learn to balance a pole on a cart
        probgraph --multirun model=sir,seir        one run for each, and a table of them
        probgraph resume=outputs/<date>/<time>     go on with a run, or extend it
        srun probgraph hosts=slurm                 one run on the devices of many hosts
        probgraph info                             versions, devices and the fast CPU path

      Add --help to any of these to see the keys that it has.
