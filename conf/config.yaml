defaults:
  - experiment_schema
  - model: seir
  - data: boarding_school
  - inference: nuts
  - task: fit # last, so that a task can change the defaults above
  - _self_

seed: 0

hydra:
  job:
    name: probgraph
  # Microseconds keep apart runs that start in the same second.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  # Leave out what JAX and other libraries log at the level INFO.
  job_logging:
    root:
      level: WARNING
  help:
    header: |
      Fit a model to data or train a network, and write the results into a run folder.

        probgraph                                  SEIR on the 1978 boarding-school outbreak
        probgraph model=sir inference.draws=2000   another model, more draws
        probgraph model=sir inference=nested       its evidence, by nested sampling
        probgraph --multirun model=sir,seir        one run for each
        probgraph task=train                       learn to balance a pole on a cart
        probgraph task=train model=characters model.text=book.txt   a language model
