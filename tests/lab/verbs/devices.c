/* The list of HCAs and their attributes, all read from sysfs. Each has one port. */
#include "hca.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <glob.h>
#include <sys/file.h>

#undef ibv_query_port

enum { MOST_HCAS = 16, LINE = 64, WIDTH_4X = 2, SPEED_NDR = 128, LINK_UP = 5, GID_TABLE = 4 };

struct opened {
    struct ibv_context context;
    enum ibv_port_state reported;
};

static struct hca hcas[MOST_HCAS];
static int n_hcas;

static int open_attribute(struct hca *hca, const char *folder, const char *name, int flags) {
    char path[2 * IBV_SYSFS_PATH_MAX];
    snprintf(path, sizeof path, "%s/%s%s", hca->device.ibdev_path, folder, name);
    return open(path, flags | O_CLOEXEC);
}

static const char *read_line(struct hca *hca, const char *name, char line[LINE]) {
    int file = open_attribute(hca, "", name, O_RDONLY);
    memset(line, 0, LINE);
    if (read(file, line, LINE - 1) > 0) line[strcspn(line, "\n")] = 0;
    close(file);
    return line;
}

static enum ibv_port_state port_state(struct hca *hca) {
    return atoi(read_line(hca, "ports/1/state", (char[LINE]){0}));
}

void add_to_counter(struct hca *hca, const char *counter, uint64_t amount) {
    char line[LINE] = "";
    int file = open_attribute(hca, "ports/1/", counter, O_RDWR);
    flock(file, LOCK_EX);
    if (read(file, line, LINE - 1) > 0 && lseek(file, 0, SEEK_SET) == 0)
        dprintf(file, "%llu\n", strtoull(line, NULL, 10) + amount);
    close(file);
}

static void find_hcas(void) {
    glob_t found;
    if (glob("/sys/class/infiniband/*/device/net/*", 0, NULL, &found)) return;
    for (; n_hcas < (int)found.gl_pathc && n_hcas < MOST_HCAS; n_hcas++) {
        struct hca *hca = &hcas[n_hcas];
        char line[LINE];
        sscanf(found.gl_pathv[n_hcas], "/sys/class/infiniband/%63[^/]/device/net/%15s", line, hca->interface);
        strcpy(hca->device.name, line);
        sprintf(hca->device.ibdev_path, "/sys/class/infiniband/%s", line);
        hca->device.node_type = IBV_NODE_CA;
        hca->roce = !strcmp(read_line(hca, "ports/1/link_layer", line), "Ethernet");
        inet_aton(read_line(hca, "lab_address", line), &hca->address);
    }
    globfree(&found);
}

struct ibv_device **ibv_get_device_list(int *count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static struct ibv_device *list[MOST_HCAS + 1];
    pthread_once(&once, find_hcas);
    for (int i = 0; i < n_hcas; i++) list[i] = &hcas[i].device;
    if (count) *count = n_hcas;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) {}
const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }
int ibv_fork_init(void) { return 0; }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct opened *opened = calloc(1, sizeof *opened);
    opened->context.device = device;
    opened->context.ops = queue_operations;
    opened->reported = port_state((struct hca *)device);
    return &opened->context;
}

int ibv_close_device(struct ibv_context *context) {
    free(context);
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    memset(attr, 0, sizeof *attr);
    attr->node_guid = attr->sys_image_guid = hca_of(context)->address.s_addr;
    attr->phys_port_cnt = attr->max_sge = 1;
    attr->max_qp = attr->max_qp_wr = attr->max_cq = attr->max_cqe = 1 << 16;
    return 0;
}

/* Verbs have no word for the lab's rates, so every port says 400G. */
int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out) {
    struct hca *hca = hca_of(context);
    struct ibv_port_attr *attr = (struct ibv_port_attr *)out;
    memset(attr, 0, offsetof(struct ibv_port_attr, flags)); /* an old caller's struct ends there */
    attr->state = port_state(hca);
    attr->phys_state = LINK_UP;
    attr->max_mtu = attr->active_mtu = IBV_MTU_4096;
    attr->gid_tbl_len = hca->roce ? GID_TABLE : 1;
    attr->pkey_tbl_len = 1;
    attr->max_msg_sz = 1 << 30;
    attr->lid = strtol(read_line(hca, "ports/1/lid", (char[LINE]){0}), NULL, 16);
    attr->active_width = WIDTH_4X;
    attr->active_speed = SPEED_NDR;
    attr->link_layer = hca->roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
    return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    char name[LINE], line[LINE];
    sprintf(name, "ports/1/gids/%d", index);
    return inet_pton(AF_INET6, read_line(hca_of(context), name, line), gid) == 1 ? 0 : (errno = EINVAL);
}

/* The default partition, with full membership. NCCL 2.32 does not load a library that lacks this call. */
int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey) {
    *pkey = 0xffff;
    return 0;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    struct opened *opened = (struct opened *)context;
    enum ibv_port_state now;
    while ((now = port_state(hca_of(context))) == opened->reported) usleep(100000);
    opened->reported = now;
    event->event_type = now == IBV_PORT_ACTIVE ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR;
    event->element.port_num = 1;
    return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event) {}

const char *ibv_event_type_str(enum ibv_event_type type) {
    return type == IBV_EVENT_PORT_ERR ? "port error" : "port active";
}

const char *ibv_wc_status_str(enum ibv_wc_status status) {
    return status == IBV_WC_RETRY_EXC_ERR ? "transport retry counter exceeded" : "another error";
}

/* This library is libmlx5 too. NCCL 2.28.9 crashes on a host where no HCA is Mellanox's. */
bool mlx5dv_is_supported(struct ibv_device *device) { return true; }
