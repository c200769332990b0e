# For a support case: all the evidence, with no host name, address or GUID in it.
#   topodiag report RUN --spec vendor --redaction-key key.json
version: 1
title: Fault evidence
sections: [findings, fabric, heatmap, matrix, spread, pairs, summary, curves, timeline, collectives, coverage, settings]
group_by: leaf
redact: true
outputs:
  - {format: html, file: vendor.html}
  - {format: json, file: vendor.json}
