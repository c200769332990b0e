"""A job: rank 0 plans, gives orders and keeps the journal, and every rank carries out the phases of a round.

Every rank loads `job` (the entry), `phases`, `path_evidence`, `messages`, `sizing` and `dispatch`, so these
import no heavy library. The rest is rank 0's, from the whole job down to one round:

    startup                   places the ranks and starts the transport
    session                   runs steps and journals their rounds; `switch_readings` does --collect
    pair_step, collectives    the two kinds of step; `steps` runs a plan and then its retests
    pair_round                one round of pairs, sized by `sizing`; `first_contact` reviews the first
    communicators             a round's groups, from connecting to teardown

`burnin` repeats steps for days, and restarts a job that has lost a node.
"""
