# Prometheus alert rules for the files that these two write, into the node exporter's textfile folder:
#   topodiag history RUNS -o topodiag-history.prom
#   topodiag report RUN -o topodiag.prom
# Add this file to `rule_files`, and set the ages and shares to suit how often you test.
groups:
  - name: topodiag-history
    rules:
      - alert: TopodiagPartFailed
        expr: topodiag_part_status{status="failed", simulated=""} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.target }} has failed, and no later run has cleared it"
      # Such as a fall of a rail or of the whole cluster, which each run by itself may pass.
      - alert: TopodiagFailureOfNoOnePart
        expr: >
          topodiag_history_open_failures{simulated=""} > 0
          unless on (cluster) topodiag_part_status{status="failed", simulated=""}
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.cluster }} has an open failure that lies in no one part: see topodiag history"
      # Traffic often cannot verify one spine or one cable between switches, so the leaves' uplinks stand for them.
      - alert: TopodiagPartsNotVerified
        expr: >
          count by (cluster, kind) (
            time() - topodiag_part_last_verified_timestamp_seconds{kind=~"endpoint|uplinks", simulated=""} > 7 * 86400
            unless ignoring (status) topodiag_part_status{status=~"failed|waived"}
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} parts of kind {{ $labels.kind }} have not been verified for a week"
      - alert: TopodiagEndpointSinking
        expr: >
          topodiag_part_trend_ratio{kind="endpoint", simulated=""} < 0.93
          and ignoring (status) topodiag_part_status{status="verified"}
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.target }} still passes, at {{ $value | humanizePercentage }} of its early bandwidth"
      - alert: TopodiagNoRecentRun
        expr: >
          time() - topodiag_history_timestamp_seconds{simulated=""} > 2 * 86400
          or time() - topodiag_run_timestamp_seconds{simulated=""} > 2 * 86400
        labels: {severity: warning}
        annotations:
          summary: "no run of {{ $labels.cluster }} has been reported for two days"
  - name: topodiag-run
    rules:
      - alert: TopodiagRunFailed
        expr: topodiag_verdict{verdict="fail", simulated=""} == 1
        labels: {severity: critical}
        annotations:
          summary: "the latest run of {{ $labels.cluster }} failed"
      - alert: TopodiagRunIncomplete
        expr: topodiag_verdict{verdict="incomplete", simulated=""} == 1
        labels: {severity: warning}
        annotations:
          summary: "the latest run of {{ $labels.cluster }} is incomplete"
      # Sockets seldom fill a fast link: lower the share for runs over tcp.
      - alert: TopodiagEndpointUnderLineRate
        expr: topodiag_endpoint_line_share{simulated=""} < 0.7
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }}/{{ $labels.rail }} has {{ $value | humanizePercentage }} of its line rate"
      - alert: TopodiagEndpointLatencyHigh
        expr: topodiag_endpoint_latency_seconds{simulated=""} / topodiag_endpoint_expected_latency_seconds > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }}/{{ $labels.rail }} has over twice the latency of its peers"
