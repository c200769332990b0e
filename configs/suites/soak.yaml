# Three days under load, for links that flap or fade as they warm up.
#   sbatch --nodes 64 burnin.sbatch soak runs/soak --topology cluster.yaml
version: 1
duration: 72h
steps:
  - diagnose: {}
  - bisection: {pairing: random, rounds: 16, agg_iters: 8}
report: [acceptance, worklist]
