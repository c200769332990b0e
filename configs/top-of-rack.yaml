# 128 GPUs on RoCE, in four racks of eight 4-GPU nodes. A rack's switch has 32 x 200G down and
# 8 x 400G up: oversubscribed 2:1.
version: 1
name: top-of-rack
nodes:
  - {name: "gpu[01-08]", rack: A1}
  - {name: "gpu[09-16]", rack: A2}
  - {name: "gpu[17-24]", rack: B1}
  - {name: "gpu[25-32]", rack: B2}
rails: mlx5_[0-3]
speed: 200G
fabric:
  routing: ecmp
  layout: top-of-rack
  nodes_per_leaf: 8
  spines: 2
  links_per_spine: 4
  uplink_speed: 400G
