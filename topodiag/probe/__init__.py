"""What the hosts and NCCL say of themselves, and what follows from it before and after a round.

1. Each rank takes an `inventory` of its host, from `sysfs`, `gpus`, `nics`, `limits` and `nccl_view`.
2. Rank 0 runs `place`: it merges them into `hosts`, finds their `rails` and `endpoints`, and in `assignment`
   makes a `binding` for each active rank.
3. `preflight` runs its table of host checks on that placement.
4. A rank starts its workers in an `nccl_environment`. After each round, `path_check` compares `nccl_log` and
   `telemetry` with the binding.
"""
