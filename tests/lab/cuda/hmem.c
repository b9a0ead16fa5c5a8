/* FI_HMEM in the libfabric plug-in. The processor faults on the model's memory, so any path that took
 * it for the host's would end this program. */
#include <cuda.h>
#include <rdma/fi_rma.h>

#include "../mpi/sides.h"

enum { SIZE = sizeof out, KEY = 5 };

static int ask_for(uint64_t caps, int mr_mode, struct fi_info **answer) {
    struct fi_info *hints = fi_allocinfo();
    hints->caps = caps;
    hints->domain_attr->mr_mode = mr_mode;
    hints->fabric_attr->prov_name = strdup("tautline");
    return fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, answer);
}

static int enrol(void *start, size_t len, enum fi_hmem_iface iface, uint64_t access, struct fid_mr **region) {
    const struct fi_mr_attr asked = {
        .mr_iov = &(struct iovec){start, len}, .iov_count = 1, .access = access, .requested_key = KEY, .iface = iface};
    return fi_mr_regattr(domain, &asked, 0, region);
}

static void copy(void *to, const void *from, size_t len) {
    OK(cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, len, NULL) || cuStreamSynchronize(NULL));
}

/* Fills the source with new bytes. */
static void renew(char *source, size_t len) {
    static char round;
    round++;
    for (size_t at = 0; at < len; at++) out[at] = at % 251 + round;
    copy(source, out, len);
}

static int holds(const char *device, size_t len) {
    copy(in, device, len);
    return memcmp(in, out, len) == 0;
}

int main(int count, char **words) {
    const uint64_t caps = FI_MSG | FI_TAGGED | FI_RMA | FI_HMEM;
    if (count > 1 && strcmp(words[1], "absent") == 0) return ask_for(caps, FI_MR_HMEM, &info) != -FI_ENODATA;
    CHECK(ask_for(caps, 0, &info) == -FI_ENODATA && ask_for(caps | FI_ATOMIC, FI_MR_HMEM, &info) == -FI_ENODATA);
    OK(ask_for(FI_TAGGED, FI_MR_HMEM, &info));
    CHECK(!(info->caps & FI_HMEM) && info->domain_attr->mr_mode == 0);
    OK(ask_for(caps, FI_MR_HMEM | FI_MR_ALLOCATED, &info));
    CHECK(info->caps & info->tx_attr->caps & info->rx_attr->caps & FI_HMEM && info->domain_attr->mr_mode == FI_MR_HMEM);
    OK(fi_fabric(info->fabric_attr, &fabric, NULL) || fi_domain(fabric, info, &domain, NULL));
    OK(fi_av_open(domain, &(struct fi_av_attr){0}, &av, NULL));
    a = open_side(info, FI_CQ_FORMAT_TAGGED, 0), b = open_side(info, FI_CQ_FORMAT_TAGGED, 0);

    CUcontext context;
    char *source, *target;
    struct fid_mr *local, *part, *window, *refused;
    OK(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxPushCurrent(context));
    OK(cuMemAlloc((CUdeviceptr *)&source, SIZE) || cuMemAlloc((CUdeviceptr *)&target, SIZE));
    CHECK(enrol(out, 8, FI_HMEM_CUDA, FI_SEND, &refused) == -FI_EINVAL);
    CHECK(enrol(source, 8, FI_HMEM_ROCR, FI_SEND, &refused) == -FI_ENOSYS);
    OK(enrol(source, SIZE, FI_HMEM_CUDA, FI_SEND | FI_READ | FI_WRITE, &local));
    OK(enrol(source + 1, 4, FI_HMEM_CUDA, FI_SEND, &part));
    OK(enrol(target, SIZE, FI_HMEM_CUDA, FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE, &window));
    void *ours = fi_mr_desc(local), *theirs = fi_mr_desc(window);

    for (size_t len = 10; len < SIZE; len *= 300) {
        renew(source + 1, len);
        POST(fi_trecv(b.ep, target, len, theirs, ANY, 1, 0, NULL));
        POST(fi_tsend(a.ep, source + 1, len, ours, b.address, 1, NULL));
        CHECK(next(b).len == len && next(a).flags & FI_SEND && holds(target, len));

        renew(source, len);
        POST(fi_send(a.ep, source, len, ours, b.address, NULL));
        POST(fi_recv(b.ep, in, len, NULL, ANY, NULL));
        CHECK(next(b).len == len && next(a).flags & FI_SEND && memcmp(in, out, len) == 0);

        renew(source, len);
        POST(fi_write(a.ep, source, len, ours, b.address, 3, KEY, NULL));
        CHECK(next(a).flags & FI_WRITE && holds(target + 3, len));

        renew(target, len);
        POST(fi_read(a.ep, source, len, ours, b.address, 0, KEY, NULL));
        CHECK(next(a).flags & FI_READ && holds(source, len));
    }

    /* An injected send, into a multi-receive buffer. */
    renew(source, 100);
    struct fi_msg pool = {&(struct iovec){target, 100}, &theirs, 1, ANY, NULL, 0};
    struct fi_msg message = {&(struct iovec){source, 100}, &ours, 1, b.address, NULL, 0};
    POST(fi_recvmsg(b.ep, &pool, FI_MULTI_RECV));
    POST(fi_sendmsg(a.ep, &message, FI_INJECT));
    CHECK(next(b).buf == target && next(a).flags & FI_SEND && holds(target, 100));

    CHECK(fi_send(a.ep, source + 1, SIZE, ours, b.address, NULL) == -FI_EINVAL);
    OK(fi_close(&window->fid) || cuMemFree((CUdeviceptr)target));
    POST(fi_write(a.ep, source, 8, ours, b.address, 0, KEY, NULL));
    CHECK(next_error(a).flags & FI_WRITE);
    OK(fi_close(&local->fid) || fi_close(&part->fid));
    close_side(a), close_side(b);
    return 0;
}
