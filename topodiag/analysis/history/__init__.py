"""What many runs of one cluster, over months, show of each of its parts."""
