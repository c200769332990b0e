"""What the ports of hosts and switches counted, judged link by link and joined with what bandwidth showed."""
