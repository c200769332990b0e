# For whoever accepts the cluster: the verdict, what was covered, and room to sign.
#   topodiag report RUN... --spec acceptance
version: 1
title: Network acceptance
sections: [findings, fabric, heatmap, summary, spread, curves, timeline, collectives, latency, coverage, settings, signoff]
group_by: rail
# The stages that a pass needs, of one run or of several. The page names any that is left out here.
requires: [audit, diagnosis, collectives, burn-in]
# A contract's own thresholds go here. The report then says that they are not the run's.
# marks: {line_warn: 90%, line_fail: 85%}
outputs:
  - {format: html, file: acceptance.html}
  - {format: junit, file: acceptance.xml}
