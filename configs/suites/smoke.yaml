# A minute or so: is every endpoint alive and near its rate? Run it before a longer suite.
#   mpirun topodiag burnin smoke --topology cluster.yaml
version: 1
cycles: 2
steps:
  - diagnose: {}
  - bisection: {agg_iters: 8}
