/* GPU memory between two processes by UCX, with the transports that are named.
 *
 *     ucx check TRANSPORTS   sends messages from memory that is freed and allocated again
 *     ucx time TRANSPORTS    does the work of `gpu_trial bench`
 */
#include <cuda.h>
#include <err.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define MUST(call) ((call) ? errx(1, "%s failed", #call) : (void)0)
#define COUNT(array) (sizeof array / sizeof *array)

enum { POOL = 256 << 20, DEPTH = 16, ROUNDS = 5, MOST_PAGES = 20000 };

static const ucp_request_param_t plain = {0};
static ucp_request_param_t on_gpu = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = UCS_MEMORY_TYPE_CUDA};
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h other;
static ucp_rkey_h key;
static CUdeviceptr pool, their_pool;
static bool is_first;
static int line;

/* Gives the other side some bytes, and returns its own, which last until the next call. */
static void *swap(const void *ours, size_t size) {
    static char theirs[1 << 16];
    MUST(write(line, ours, size) <= 0 || read(line, theirs, sizeof theirs) <= 0);
    return theirs;
}

static void finish(ucs_status_ptr_t request) {
    ucs_status_t status = UCS_PTR_STATUS(request);
    if (UCS_PTR_IS_PTR(request)) {
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
            ucp_worker_progress(worker);
        ucp_request_free(request);
    }
    MUST(status);
}

static ucs_status_ptr_t post(bool sends, CUdeviceptr at, size_t size) {
    const ucp_request_param_t *how = size ? &on_gpu : &plain;
    return sends ? ucp_tag_send_nbx(other, (void *)at, size, 1, how)
                 : ucp_tag_recv_nbx(worker, (void *)at, size, 1, UINT64_MAX, how);
}

static void start(const char *transports) {
    int ends[2];
    MUST(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    is_first = fork() > 0;
    line = ends[is_first];
    close(ends[!is_first]);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(120);

    CUcontext gpu;
    MUST(cuInit(0) || cuDevicePrimaryCtxRetain(&gpu, 0) || cuCtxPushCurrent(gpu));
    ucp_config_t *config;
    MUST(ucp_config_read(NULL, NULL, &config) || ucp_config_modify(config, "TLS", transports));
    MUST(ucp_config_modify(config, "NET_DEVICES", "lo"));
    const ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA};
    MUST(ucp_init(&features, config, &context) || ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    ucp_worker_attr_t own = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    MUST(ucp_worker_query(worker, &own));
    const ucp_ep_params_t target = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
        .address = swap(own.address, own.address_length),
    };
    MUST(ucp_ep_create(worker, &target, &other));
}

static void check(void) {
    static const size_t sizes[] = {8, 100000, 4 << 20, 4 << 20, 4 << 20};
    static char bytes[4 << 20], expected[4 << 20];
    for (size_t number = 0; number < COUNT(sizes); number++) {
        size_t size = sizes[number];
        for (size_t at = 0; at < size; at++)
            expected[at] = at % 251 + number;
        CUdeviceptr buffer;
        MUST(cuMemAlloc(&buffer, size) || cuMemcpyHtoD(buffer, is_first ? expected : bytes, size));
        finish(post(is_first, buffer, size));
        MUST(cuMemcpyAsync((CUdeviceptr)bytes, buffer, size, NULL) || cuStreamSynchronize(NULL));
        if (memcmp(bytes, expected, size))
            errx(1, "wrong bytes in message %zu", number);
        finish(post(!is_first, 0, 0));
        MUST(cuMemFree(buffer));
    }
}

static void ping_pong(size_t size) {
    finish(post(is_first, pool, size));
    finish(post(!is_first, pool, size));
}

static void stream(size_t size) {
    ucs_status_ptr_t requests[DEPTH];
    for (int at = 0; at < DEPTH; at++)
        requests[at] = post(is_first, pool, size);
    for (int at = 0; at < DEPTH; at++)
        finish(requests[at]);
    finish(post(!is_first, 0, 0));
}

static size_t page_count(size_t size) { return size == 2048 ? MOST_PAGES : 4096; }

static void pages(size_t size) {
    static ucs_status_ptr_t requests[MOST_PAGES];
    size_t count = page_count(size);
    for (size_t at = 0; at < count; at++)
        requests[at] = ucp_put_nbx(other, (char *)pool + at * size, size, their_pool + at * 7919 % count * size, key, &on_gpu);
    for (size_t at = 0; at < count; at++)
        finish(requests[at]);
    finish(ucp_ep_flush_nbx(other, &plain));
}

static int ascending(const void *a, const void *b) { return *(const double *)a > *(const double *)b ? 1 : -1; }

static void measure(const char *name, void work(size_t), size_t size, int repeats, int count) {
    double times[1 + ROUNDS];
    for (int round = 0; round <= ROUNDS; round++) {
        struct timespec began, ended;
        clock_gettime(CLOCK_MONOTONIC, &began);
        for (int repeat = 0; repeat < repeats; repeat++)
            work(size);
        clock_gettime(CLOCK_MONOTONIC, &ended);
        times[round] = ((ended.tv_sec - began.tv_sec) * 1e6 + (ended.tv_nsec - began.tv_nsec) / 1e3) / repeats / count;
    }
    qsort(times + 1, ROUNDS, sizeof *times, ascending);
    if (is_first)
        dprintf(STDOUT_FILENO, "%s%zu %f\n", name, size, times[1 + ROUNDS / 2]);
}

static void time_all(void) {
    static const size_t sizes[] = {8, 4 << 10, 16 << 10, 128 << 10, 1 << 20, 8 << 20, 64 << 20};
    MUST(cuMemAlloc(&pool, POOL));
    const ucp_mem_map_params_t all = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = (void *)pool,
        .length = POOL,
    };
    void *packed;
    size_t packed_size;
    MUST(ucp_mem_map(context, &all, &on_gpu.memh) || ucp_rkey_pack(context, on_gpu.memh, &packed, &packed_size));
    on_gpu.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
    MUST(ucp_ep_rkey_unpack(other, swap(packed, packed_size), &key));
    memcpy(&their_pool, swap(&pool, sizeof pool), sizeof pool);
    for (size_t at = 0; at < COUNT(sizes); at++) {
        int repeats = (64 << 20) / sizes[at];
        repeats = repeats < 2 ? 2 : repeats > 200 ? 200 : repeats;
        measure("ping-pong ", ping_pong, sizes[at], repeats, 2);
        measure("stream ", stream, sizes[at], (repeats + DEPTH - 1) / DEPTH, DEPTH);
    }
    if (is_first) {
        measure("pages 4096x", pages, 32 << 10, 1, 1);
        measure("pages 20000x", pages, 2048, 1, 1);
    }
}

int main(int count, char **words) {
    if (count != 3)
        errx(2, "usage: ucx check|time TRANSPORTS");
    start(words[2]);
    strcmp(words[1], "check") ? time_all() : check();
    ping_pong(0);
    swap("", 1);
    int status = 0;
    if (is_first)
        wait(&status);
    _exit(status != 0);
}
