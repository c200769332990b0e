/* Queue pairs and completion queues, for RDMA writes and reads.
 *
 * A queue pair's number is a TCP port on its HCA's interface. Its initiator thread dials the peer and carries
 * out one request at a time; its target thread serves the peer's. A request that hears nothing for as long as
 * a real HCA would keep retrying completes with error 12, whatever the reason for the silence.
 */
#include "hca.h"

#include <math.h>
#include <netinet/tcp.h>
#include <poll.h>

enum { DEPTH = 2048, MOST_INLINE = 1024, LOOK_MS = 10, ROUTED_GID = 3, SEND_BUFFER_BYTES = 1 << 16 };
static const double FOR_EVER = INFINITY;

struct header {
    uint64_t address;
    uint32_t opcode, key, length, immediate;
};

struct request {
    struct request *next;
    struct ibv_send_wr wr;
    struct ibv_sge local;
    char inlined[];
};

struct cq {
    struct ibv_cq ibv;
    struct ibv_wc entries[DEPTH];
    _Atomic unsigned added, polled;
};

struct qp {
    struct ibv_qp ibv; /* its mutex guards both queues */
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    int listener;
    _Atomic bool closing;
    pthread_t initiator, target;
    struct request *first, **end;
    uint64_t receives[DEPTH];
    _Atomic unsigned receives_posted, receives_used;
};

/* A test's switch names another variable, so that a fault can follow one of topodiag's own settings. */
static bool is_set(const char *test_switch) { return getenv(test_switch) && getenv(getenv(test_switch)); }

static size_t next_piece(size_t left) { return left < PIECE_BYTES ? left : PIECE_BYTES; }

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *owner, struct ibv_comp_channel *channel,
                             int vector) {
    struct cq *cq = calloc(1, sizeof *cq);
    cq->ibv.context = context;
    cq->ibv.cq_context = owner;
    return &cq->ibv;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
    free(cq);
    return 0;
}

static void add_completion(struct ibv_cq *ibv, struct ibv_wc completion) {
    struct cq *cq = (struct cq *)ibv;
    pthread_mutex_lock(&ibv->mutex);
    if (cq->added - cq->polled == DEPTH) abort();
    cq->entries[cq->added % DEPTH] = completion;
    cq->added++;
    pthread_mutex_unlock(&ibv->mutex);
}

static int poll_cq(struct ibv_cq *ibv, int room, struct ibv_wc *out) {
    struct cq *cq = (struct cq *)ibv;
    int count = 0;
    for (; count < room && cq->polled != cq->added; cq->polled++) out[count++] = cq->entries[cq->polled % DEPTH];
    return count;
}

/* Send or receive all of a buffer. False if the queue pair closes, or nothing moves for `patience_s`. */
static bool move(struct qp *qp, int sock, short way, void *buffer, size_t length, double patience_s) {
    for (int silent_ms = 0; length;) {
        if (qp->closing || silent_ms > 1000 * patience_s) return false;
        ssize_t moved = way == POLLOUT ? send(sock, buffer, length, MSG_NOSIGNAL) : recv(sock, buffer, length, 0);
        if (moved > 0) {
            buffer = (char *)buffer + moved, length -= moved, silent_ms = 0;
            continue;
        }
        bool may_move = moved < 0 && errno == EAGAIN; /* otherwise the connection is gone, which is silence too */
        if (!poll(&(struct pollfd){sock, way, 0}, may_move, LOOK_MS)) silent_ms += LOOK_MS;
    }
    return true;
}

/* Move a request's payload between a socket and registered memory, and count it as a port does, in words. */
static enum ibv_wc_status move_payload(struct qp *qp, int sock, short way, uint32_t key, uint64_t address,
                                       size_t length, double patience_s) {
    char piece[PIECE_BYTES];
    bool crawls = is_set("LAB_HCA_CRAWLS_IF_SET") || (getenv("LAB_HCA_CRAWLS_IF_SMALL") && length <= 128 << 10);
    if (way == POLLOUT && crawls) usleep(length / 4); /* 4 MB/s for each queue pair */
    for (size_t done = 0, size; (size = next_piece(length - done)); done += size) {
        if (way == POLLOUT && !load(key, address + done, piece, size)) return IBV_WC_LOC_PROT_ERR;
        if (!move(qp, sock, way, piece, size, patience_s)) return IBV_WC_RETRY_EXC_ERR;
        if (way == POLLIN && !store(key, address + done, piece, size)) return IBV_WC_LOC_PROT_ERR;
    }
    const char *counter = way == POLLOUT ? "counters/port_xmit_data" : "counters/port_rcv_data";
    if (length >= 1024) add_to_counter(hca_of(qp->ibv.context), counter, length / 4);
    return IBV_WC_SUCCESS;
}

static int open_socket(struct hca *hca) {
    int sock = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), on = 1, bytes = SEND_BUFFER_BYTES;
    struct sockaddr_in own = {AF_INET, 0, hca->address};
    setsockopt(sock, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    setsockopt(sock, SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes);
    if (bind(sock, (struct sockaddr *)&own, sizeof own)) abort(); /* the lab routes by source address */
    return sock;
}

/* The lab's addresses are 10.RAIL.NODE.2, and a LID is their middle. Only RoCE v2 over IPv4 is routed. */
static int dial(struct qp *qp) {
    struct hca *hca = hca_of(qp->ibv.context);
    struct ibv_ah_attr *path = &qp->attr.ah_attr;
    struct sockaddr_in peer = {AF_INET, htons(qp->attr.dest_qp_num), {htonl(10 << 24 | path->dlid << 8 | 2)}};
    if (hca->roce && path->grh.sgid_index != ROUTED_GID) return -1;
    if (hca->roce) memcpy(&peer.sin_addr, &path->grh.dgid.raw[12], sizeof peer.sin_addr);
    int sock = open_socket(hca);
    connect(sock, (struct sockaddr *)&peer, sizeof peer);
    return sock;
}

static enum ibv_wc_status carry_out(struct qp *qp, int sock, struct request *request) {
    struct ibv_send_wr *wr = &request->wr;
    struct ibv_sge *local = &request->local;
    struct header header = {wr->wr.rdma.remote_addr, wr->opcode, wr->wr.rdma.rkey, local->length, wr->imm_data};
    double patience_s = qp->attr.timeout ? ldexp(4.096e-6, qp->attr.timeout) * (qp->attr.retry_cnt + 1) : FOR_EVER;
    enum ibv_wc_status status = IBV_WC_SUCCESS;
    if (!move(qp, sock, POLLOUT, &header, sizeof header, patience_s)) return IBV_WC_RETRY_EXC_ERR;
    if (wr->send_flags & IBV_SEND_INLINE) {
        if (!move(qp, sock, POLLOUT, request->inlined, local->length, patience_s)) return IBV_WC_RETRY_EXC_ERR;
    } else {
        short way = wr->opcode == IBV_WR_RDMA_READ ? POLLIN : POLLOUT;
        if ((status = move_payload(qp, sock, way, local->lkey, local->addr, local->length, patience_s))) return status;
    }
    return move(qp, sock, POLLIN, &status, sizeof status, patience_s) ? status : IBV_WC_RETRY_EXC_ERR;
}

static struct request *take_request(struct qp *qp) {
    pthread_mutex_lock(&qp->ibv.mutex);
    while (!qp->first && !qp->closing) pthread_cond_wait(&qp->ibv.cond, &qp->ibv.mutex);
    struct request *request = qp->first;
    if (request && !(qp->first = request->next)) qp->end = &qp->first;
    pthread_mutex_unlock(&qp->ibv.mutex);
    return request;
}

static void *initiate(void *argument) {
    struct qp *qp = argument;
    int sock = -1;
    enum ibv_wc_status status = IBV_WC_SUCCESS;
    for (struct request *request; (request = take_request(qp)); free(request)) {
        if (sock < 0) sock = dial(qp);
        status = status ? IBV_WC_WR_FLUSH_ERR : carry_out(qp, sock, request);
        if (qp->closing) continue;
        if (status == IBV_WC_RETRY_EXC_ERR) add_to_counter(hca_of(qp->ibv.context), "hw_counters/local_ack_timeout_err", 1);
        struct ibv_wc completion = {.wr_id = request->wr.wr_id, .status = status, .qp_num = qp->ibv.qp_num};
        completion.opcode = request->wr.opcode == IBV_WR_RDMA_READ ? IBV_WC_RDMA_READ : IBV_WC_RDMA_WRITE;
        if (status || request->wr.send_flags & IBV_SEND_SIGNALED) add_completion(qp->ibv.send_cq, completion);
    }
    close(sock);
    return NULL;
}

static void *serve(void *argument) {
    struct qp *qp = argument;
    int sock = -1;
    while (!qp->closing && (sock = accept4(qp->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)) < 0)
        poll(&(struct pollfd){qp->listener, POLLIN, 0}, 1, LOOK_MS);
    for (struct header header; move(qp, sock, POLLIN, &header, sizeof header, FOR_EVER);) {
        short way = header.opcode == IBV_WR_RDMA_READ ? POLLOUT : POLLIN;
        enum ibv_wc_status status = IBV_WC_SUCCESS;
        if (move_payload(qp, sock, way, header.key, header.address, header.length, FOR_EVER))
            status = IBV_WC_REM_ACCESS_ERR;
        if (!move(qp, sock, POLLOUT, &status, sizeof status, FOR_EVER) || status) break;
        if (header.opcode != IBV_WR_RDMA_WRITE_WITH_IMM) continue;
        while (!qp->closing && qp->receives_used == qp->receives_posted) usleep(100);
        add_completion(qp->ibv.recv_cq, (struct ibv_wc){
            .wr_id = qp->receives[qp->receives_used++ % DEPTH], .opcode = IBV_WC_RECV_RDMA_WITH_IMM,
            .byte_len = header.length, .imm_data = header.immediate, .qp_num = qp->ibv.qp_num,
            .wc_flags = IBV_WC_WITH_IMM});
    }
    close(sock);
    return NULL;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init) {
    if (is_set("LAB_HCA_CRASHES_IF_SET")) abort();
    struct qp *qp = calloc(1, sizeof *qp);
    struct sockaddr_in own;
    qp->listener = open_socket(hca_of(pd->context));
    if (listen(qp->listener, 1) || getsockname(qp->listener, (struct sockaddr *)&own, &(socklen_t){sizeof own})) abort();
    qp->ibv = (struct ibv_qp){.context = pd->context, .qp_context = init->qp_context, .pd = pd,
                              .send_cq = init->send_cq, .recv_cq = init->recv_cq, .qp_num = ntohs(own.sin_port)};
    qp->init = *init;
    qp->end = &qp->first;
    pthread_create(&qp->initiator, NULL, initiate, qp);
    pthread_create(&qp->target, NULL, serve, qp);
    return &qp->ibv;
}

int ibv_modify_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask) {
    struct ibv_qp_attr *own = &((struct qp *)ibv)->attr;
    if (mask & IBV_QP_STATE) own->qp_state = ibv->state = attr->qp_state;
    if (mask & IBV_QP_AV) own->ah_attr = attr->ah_attr;
    if (mask & IBV_QP_DEST_QPN) own->dest_qp_num = attr->dest_qp_num;
    if (mask & IBV_QP_TIMEOUT) own->timeout = attr->timeout;
    if (mask & IBV_QP_RETRY_CNT) own->retry_cnt = attr->retry_cnt;
    return 0;
}

int ibv_query_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init) {
    *attr = ((struct qp *)ibv)->attr;
    *init = ((struct qp *)ibv)->init;
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *ibv) {
    struct qp *qp = (struct qp *)ibv;
    pthread_mutex_lock(&ibv->mutex);
    qp->closing = true;
    pthread_cond_signal(&ibv->cond);
    pthread_mutex_unlock(&ibv->mutex);
    pthread_join(qp->initiator, NULL);
    pthread_join(qp->target, NULL);
    close(qp->listener);
    free(qp);
    return 0;
}

static int post_send(struct ibv_qp *ibv, struct ibv_send_wr *wr, struct ibv_send_wr **refused) {
    struct qp *qp = (struct qp *)ibv;
    for (; (*refused = wr); wr = wr->next) {
        struct ibv_sge local = wr->num_sge ? wr->sg_list[0] : (struct ibv_sge){0};
        size_t inlined = wr->send_flags & IBV_SEND_INLINE ? local.length : 0;
        bool is_rdma = wr->opcode <= IBV_WR_RDMA_WRITE_WITH_IMM || wr->opcode == IBV_WR_RDMA_READ;
        if (!is_rdma || wr->num_sge > 1 || inlined > MOST_INLINE) return EINVAL;
        struct request *request = malloc(sizeof *request + inlined);
        *request = (struct request){NULL, *wr, local};
        if (inlined) memcpy(request->inlined, (void *)local.addr, inlined);
        pthread_mutex_lock(&ibv->mutex);
        *qp->end = request;
        qp->end = &request->next;
        pthread_cond_signal(&ibv->cond);
        pthread_mutex_unlock(&ibv->mutex);
    }
    return 0;
}

static int post_recv(struct ibv_qp *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **refused) {
    struct qp *qp = (struct qp *)ibv;
    for (; (*refused = wr); wr = wr->next) {
        if (qp->receives_posted - qp->receives_used == DEPTH) return ENOMEM;
        qp->receives[qp->receives_posted % DEPTH] = wr->wr_id;
        qp->receives_posted++;
    }
    return 0;
}

const struct ibv_context_ops queue_operations = {.poll_cq = poll_cq, .post_send = post_send, .post_recv = post_recv};
