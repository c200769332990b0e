# Two hours, for signing off a new cluster: every part named, the fabric loaded, latency and collectives checked.
#   mpirun topodiag burnin acceptance --topology cluster.yaml --require-all --out runs/acceptance
# With no GPUs yet, add --transport rdma or tcp: the collectives are left out, and the result says so.
version: 1
duration: 2h
steps:
  - diagnose: {}
  - bisection: {agg_iters: 8}
  - bisection: {pairing: random, rounds: 4}
  - bisection: {min_size: 4K, max_size: 256M, step_factor: 16, pairing: random, rounds: 1}
  - latency: {}
  - collectives: {ops: [all_reduce, all_gather], groups: [node, rail, world]}
report: [acceptance, worklist]
