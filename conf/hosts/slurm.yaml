# For `srun probgraph hosts=slurm`. A step on several nodes needs a trusted network.
defaults:
  - /slurm_schema@_here_
  - _self_

coordinator: null # null is the step's first node, or loopback if it has no other
listen: null # this machine's address; null is the coordinator's, or the one that faces it
local_devices: null # null is one GPU each for tasks that share a node, and otherwise all
timeout: 60 # seconds within which the others stop when one dies
join_timeout: 300 # seconds to wait for all to arrive
