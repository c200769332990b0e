# One server with eight GPUs, each beside a NIC of its own, as in a DGX H100.
# Put your host's name under `nodes`; `nvidia-smi topo -m` shows which NIC is beside which GPU.
version: 1
name: one-node
nodes: gpu001
rails: [mlx5_0, mlx5_3, mlx5_4, mlx5_5, mlx5_6, mlx5_9, mlx5_10, mlx5_11]  # the others serve storage
speed: 400G
nvlink_speed: 450 GB/s      # of one GPU, in one direction
