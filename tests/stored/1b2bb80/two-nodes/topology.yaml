version: 1
name: two
nodes: "gpu[1-2]"
rails: [0, 1]
speed: 400G
fabric:
  layout: rail-optimized
  nodes_per_leaf: 2
  spines: 1
  links_per_spine: 1
