/* Memory regions. A GPU's memory is reached by CUDA copies, which shows that GPUDirect's path works. */
#include "hca.h"

#include <dlfcn.h>

#undef ibv_reg_mr

enum { MOST_REGIONS = 2048, CU_POINTER_MEMORY_TYPE = 2, CU_ON_DEVICE = 2 };

/* A region's key is its place here, plus one. The lock also guards the GPU's staging buffer. */
static struct region {
    struct ibv_mr mr;
    void *cuda_context;
} regions[MOST_REGIONS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Call a function of the CUDA driver, if the process has loaded it. Its arguments must be 64 bits wide. */
#define CUDA(name, ...) (driver() ? ((int (*)())dlsym(driver(), #name))(__VA_ARGS__) : -1)

static void *driver(void) {
    static void *library;
    if (!library) library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return library;
}

static void *cuda_context_of(void *address) {
    unsigned type = 0;
    void *context = NULL;
    if (CUDA(cuPointerGetAttribute, &type, (long)CU_POINTER_MEMORY_TYPE, address) || type != CU_ON_DEVICE) return NULL;
    CUDA(cuCtxGetCurrent, &context);
    return context;
}

static void *stream, *staging;

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access) {
    void *cuda_context = cuda_context_of(address);
    struct region *region = regions;
    pthread_mutex_lock(&lock);
    if (cuda_context && !stream) {
        CUDA(cuStreamCreate, &stream, 1L); /* non-blocking: NCCL's kernels wait for these copies */
        CUDA(cuMemHostAlloc, &staging, (long)PIECE_BYTES, 0L);
    }
    while (region < regions + MOST_REGIONS && region->mr.pd) region++;
    uint32_t key = region - regions + 1;
    if (key <= MOST_REGIONS) *region = (struct region){{pd->context, pd, address, length, 0, key, key}, cuda_context};
    pthread_mutex_unlock(&lock);
    if (key <= MOST_REGIONS) return &region->mr;
    errno = ENOMEM;
    return NULL;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access) {
    return ibv_reg_mr(pd, address, length, access);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    pthread_mutex_lock(&lock);
    mr->pd = NULL;
    pthread_mutex_unlock(&lock);
    return 0;
}

static bool copy_on_gpu(struct region *region, void *to, const void *from, size_t length) {
    return !CUDA(cuCtxSetCurrent, region->cuda_context) && !CUDA(cuMemcpyAsync, to, from, length, stream) &&
           !CUDA(cuStreamSynchronize, stream);
}

/* With the lock held. */
static struct region *covering(uint32_t key, uint64_t address, size_t length) {
    if (key < 1 || key > MOST_REGIONS) return NULL;
    struct ibv_mr *mr = &regions[key - 1].mr;
    uint64_t start = (uintptr_t)mr->addr;
    return mr->pd && address >= start && address + length <= start + mr->length ? &regions[key - 1] : NULL;
}

bool load(uint32_t key, uint64_t address, void *piece, size_t length) {
    pthread_mutex_lock(&lock);
    struct region *region = covering(key, address, length);
    bool done = region && (!region->cuda_context || copy_on_gpu(region, staging, (void *)address, length));
    if (done) memcpy(piece, region->cuda_context ? staging : (void *)address, length);
    pthread_mutex_unlock(&lock);
    return done;
}

bool store(uint32_t key, uint64_t address, const void *piece, size_t length) {
    pthread_mutex_lock(&lock);
    struct region *region = covering(key, address, length);
    bool done = region;
    if (region && region->cuda_context) {
        done = copy_on_gpu(region, (void *)address, memcpy(staging, piece, length), length);
    } else if (region) {
        /* NCCL polls the last word of a record, so words must land whole and in order. memcpy's need not. */
        size_t words = address % 8 ? 0 : length / 8;
        for (size_t i = 0; i < words; i++) {
            uint64_t word;
            memcpy(&word, (const char *)piece + 8 * i, 8);
            ((volatile uint64_t *)address)[i] = word;
        }
        memcpy((char *)address + 8 * words, (const char *)piece + 8 * words, length - 8 * words);
    }
    pthread_mutex_unlock(&lock);
    return done;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *pd = calloc(1, sizeof *pd);
    pd->context = context;
    return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
    free(pd);
    return 0;
}
