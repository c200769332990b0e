/* A libibverbs for one process, in which a write completes as it is posted. It shows what the caller asks for
 * and how fast, and nothing about real verbs. It refuses what a device would: a wrong key, a full queue, or
 * too long a message. Its devices are mlx5_0 and mlx5_1.
 */
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdlib.h>

#undef ibv_query_port

enum { MOST = 4096 };

/* For the caller to set. */
int copies = 1, max_qp_wr = 32768, max_msg_sz = 1 << 30, port_flags = 0, mtu[2] = {IBV_MTU_4096, IBV_MTU_4096};

struct cq {
    struct ibv_cq ibv;
    struct qp *owner;
    unsigned frees[MOST]; /* how many requests each completion takes off the send queue */
    _Atomic unsigned added, polled;
};

static struct qp {
    struct ibv_qp ibv;
    struct ibv_qp_attr attr;
    unsigned depth, held, unsignalled;
    _Atomic int receives;
    uint64_t sent;
} qps[MOST];
static struct ibv_mr regions[MOST];
static _Atomic unsigned n_qps = 1, n_regions = 1;
static struct ibv_device devices[] = {{.name = "mlx5_0"}, {.name = "mlx5_1"}}, *list[] = {devices, devices + 1, 0};

/* For the caller to read. */
struct ibv_qp_attr *attributes_of(int number) { return &qps[number].attr; }
uint64_t bytes_sent_by(int number) { return qps[number].sent; }
int device_of(int number) { return qps[number].ibv.context->device - devices; }
int n_open; /* objects are made and freed by one thread */

static bool covers(uint32_t key, struct ibv_pd *pd, uint64_t address, uint32_t length) {
    uint64_t start = (uintptr_t)regions[key].addr;
    return regions[key].pd == pd && address >= start && address + length <= start + regions[key].length;
}

static void complete(struct ibv_cq *ibv, unsigned frees) {
    struct cq *cq = (struct cq *)ibv;
    if (cq->added - cq->polled >= (unsigned)ibv->cqe) abort();
    cq->frees[cq->added % MOST] = frees;
    cq->added++;
}

static int post_send(struct ibv_qp *ibv, struct ibv_send_wr *wr, struct ibv_send_wr **refused) {
    struct qp *qp = (struct qp *)ibv, *peer = &qps[qp->attr.dest_qp_num];
    for (; (*refused = wr); wr = wr->next) {
        struct ibv_sge *data = wr->sg_list;
        if (++qp->held > qp->depth) return ENOMEM;
        if (qp->attr.qp_state != IBV_QPS_RTS || qp->attr.sq_psn != peer->attr.rq_psn) return EINVAL;
        if (data->length > (unsigned)max_msg_sz || !covers(data->lkey, ibv->pd, data->addr, data->length)) return EINVAL;
        if (!covers(wr->wr.rdma.rkey, peer->ibv.pd, wr->wr.rdma.remote_addr, data->length)) return EINVAL;
        bool notifies = wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
        if (copies || notifies) memcpy((void *)wr->wr.rdma.remote_addr, (void *)data->addr, data->length);
        if (notifies && peer->receives-- == 0) return EINVAL;
        if (notifies) complete(peer->ibv.recv_cq, 0);
        else qp->sent += data->length;
        qp->unsignalled++;
        if (wr->send_flags & IBV_SEND_SIGNALED) complete(ibv->send_cq, qp->unsignalled), qp->unsignalled = 0;
    }
    return 0;
}

static int post_recv(struct ibv_qp *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **refused) {
    ((struct qp *)ibv)->receives++;
    return 0;
}

static int poll_cq(struct ibv_cq *ibv, int room, struct ibv_wc *out) {
    struct cq *cq = (struct cq *)ibv;
    if (cq->polled == cq->added) return 0;
    cq->owner->held -= cq->frees[cq->polled++ % MOST];
    *out = (struct ibv_wc){0};
    return 1;
}

static void *opened(size_t size) { return n_open++, calloc(1, size); }
static int closed(void *object) { return n_open--, free(object), 0; }

struct ibv_device **ibv_get_device_list(int *count) { return *count = 2, list; }
void ibv_free_device_list(struct ibv_device **list) {}
const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }
const char *ibv_wc_status_str(enum ibv_wc_status status) { return "success"; }
int ibv_close_device(struct ibv_context *context) { return closed(context); }
struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *pd = opened(sizeof *pd);
    return pd->context = context, pd;
}
int ibv_dealloc_pd(struct ibv_pd *pd) { return closed(pd); }
int ibv_dereg_mr(struct ibv_mr *mr) { return n_open--, mr->pd = NULL, 0; }
int ibv_destroy_cq(struct ibv_cq *cq) { return closed(cq); }
int ibv_destroy_qp(struct ibv_qp *qp) { return n_open--, 0; }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = opened(sizeof *context);
    *context = (struct ibv_context){device, {.poll_cq = poll_cq, .post_send = post_send, .post_recv = post_recv}};
    return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    *attr = (struct ibv_device_attr){.max_qp_wr = max_qp_wr};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out) {
    int device = context->device - devices;
    *(struct ibv_port_attr *)out = (struct ibv_port_attr){
        .active_mtu = mtu[device], .max_msg_sz = max_msg_sz, .lid = 100 + device, .flags = port_flags};
    return 0;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access) {
    unsigned key = n_regions++;
    n_open++;
    regions[key] = (struct ibv_mr){pd->context, pd, address, length, .lkey = key, .rkey = key};
    return &regions[key];
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *owner, struct ibv_comp_channel *channel,
                             int vector) {
    struct cq *cq = opened(sizeof *cq);
    return cq->ibv.cqe = depth, &cq->ibv;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init) {
    if (init->cap.max_send_wr > (unsigned)max_qp_wr) return errno = EINVAL, NULL;
    struct qp *qp = &qps[n_qps++];
    n_open++;
    qp->ibv = (struct ibv_qp){pd->context, NULL, pd, init->send_cq, init->recv_cq, .qp_num = qp - qps};
    qp->depth = init->cap.max_send_wr;
    ((struct cq *)init->send_cq)->owner = qp;
    ((struct cq *)init->recv_cq)->owner = qp;
    return &qp->ibv;
}

#define KEEP(flag, field) \
    if (mask & flag) own->field = attr->field

int ibv_modify_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask) {
    struct ibv_qp_attr *own = &((struct qp *)ibv)->attr;
    KEEP(IBV_QP_STATE, qp_state);
    KEEP(IBV_QP_PKEY_INDEX, pkey_index);
    KEEP(IBV_QP_AV, ah_attr);
    KEEP(IBV_QP_PATH_MTU, path_mtu);
    KEEP(IBV_QP_DEST_QPN, dest_qp_num);
    KEEP(IBV_QP_RQ_PSN, rq_psn);
    KEEP(IBV_QP_SQ_PSN, sq_psn);
    KEEP(IBV_QP_TIMEOUT, timeout);
    KEEP(IBV_QP_RETRY_CNT, retry_cnt);
    return 0;
}
