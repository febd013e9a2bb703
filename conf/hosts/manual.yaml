# Start the same command once for each index. Anything but loopback needs a trusted network.
defaults:
  - /manual_schema@_here_
  - _self_

processes: 2
index: null # of this process, from 0, which is the leader
coordinator: 127.0.0.1:29400 # the leader's address
listen: null # this machine's address; null is the coordinator's, or the one that faces it
local_devices: null # the numbers of the GPUs that this process takes; null is all
timeout: 60 # seconds within which the others stop when one dies
join_timeout: 300 # seconds to wait for all to arrive
