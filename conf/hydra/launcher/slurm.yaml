# A sweep as a Slurm job array. It needs probgraph[submitit], and a folder that the nodes share.
defaults:
  - submitit_slurm
  - _self_

partition: null # null is the cluster's default
cpus_per_task: 4 # one for each chain
mem_gb: 8
gpus_per_node: null
timeout_min: 240
max_num_timeout: 5 # a job that runs out of time is queued again, and goes on from its checkpoint
array_parallelism: 64
stderr_to_stdout: true
