# 1,024 GPUs in four units of 32 nodes. Each unit has a 64-port leaf for each rail, with as many
# cables up as down, so the fabric is non-blocking.
version: 1
name: rail-optimized-pod
nodes: gpu[001-128]
rails: [mlx5_0, mlx5_3, mlx5_4, mlx5_5, mlx5_6, mlx5_9, mlx5_10, mlx5_11]
speed: NDR
nvlink_speed: 450 GB/s
fabric:
  routing: adaptive
  layout: rail-optimized
  nodes_per_leaf: 32
  spines: 16
  links_per_spine: 2
