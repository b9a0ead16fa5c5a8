/* Endpoints, each with a queue and a counter, for the tests of the plug-in's C API. */
#include <pthread.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#define CHECK(condition)                                             \
    do {                                                             \
        if (!(condition)) {                                          \
            fprintf(stderr, "line %d: %s\n", __LINE__, #condition);  \
            exit(1);                                                 \
        }                                                            \
    } while (0)
#define OK(call) CHECK((call) == 0)
#define POST(call) \
    for (ssize_t status; (status = (call)) != 0; fi_cq_read(a.cq, NULL, 0)) CHECK(status == -FI_EAGAIN)
#define PATIENCE 20000
#define ANY FI_ADDR_UNSPEC

struct side {
    struct fid_ep *ep;
    struct fid_cq *cq;
    struct fid_cntr *counter;
    fi_addr_t address;
};

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;
static struct side a, b;
static _Alignas(8) char out[1 << 20], in[1 << 20], first, second;

static inline int ask(const char *node, const char *service, uint64_t flags, uint64_t caps, struct fi_info **answer) {
    struct fi_info *hints = fi_allocinfo();
    hints->caps = caps;
    hints->fabric_attr->prov_name = strdup("tautline");
    int status = fi_getinfo(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), node, service, flags, hints, answer);
    fi_freeinfo(hints);
    return status;
}

/* Without a counter, an inject call has a shorter way. */
static struct side open_uncounted(struct fi_info *with, enum fi_cq_format format, uint64_t selective) {
    struct side side = {0};
    OK(fi_endpoint(domain, with, &side.ep, NULL));
    OK(fi_cq_open(domain, &(struct fi_cq_attr){.size = 2, .format = format, .wait_obj = FI_WAIT_FD}, &side.cq, NULL));
    OK(fi_ep_bind(side.ep, &av->fid, 0));
    OK(fi_ep_bind(side.ep, &side.cq->fid, FI_TRANSMIT | FI_RECV | selective));
    return side;
}

static struct side open_side(struct fi_info *with, enum fi_cq_format format, uint64_t selective) {
    struct side side = open_uncounted(with, format, selective);
    char name[64];
    OK(fi_cntr_open(domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &side.counter, NULL));
    OK(fi_ep_bind(side.ep, &side.counter->fid, FI_SEND | FI_READ | FI_WRITE));
    OK(fi_enable(side.ep));
    size_t len = 0;
    CHECK(fi_getname(&side.ep->fid, NULL, &len) == -FI_ETOOSMALL && len == (with->addr_format ? 16 : sizeof name));
    OK(fi_getname(&side.ep->fid, name, &len));
    CHECK(fi_av_insert(av, name, 1, &side.address, 0, NULL) == 1);
    return side;
}

static void close_side(struct side side) {
    CHECK(fi_close(&side.cq->fid) == -FI_EBUSY);
    OK(fi_close(&side.ep->fid));
    OK(fi_close(&side.cq->fid));
    OK(fi_close(&side.counter->fid));
    OK(fi_av_remove(av, &side.address, 1, 0));
}

static struct fi_cq_tagged_entry next(struct side side) {
    struct fi_cq_tagged_entry entry;
    CHECK(fi_cq_sread(side.cq, &entry, 1, NULL, PATIENCE) == 1);
    return entry;
}

static struct fi_cq_err_entry next_error(struct side side) {
    struct fi_cq_err_entry entry = {0};
    CHECK(fi_cq_sread(side.cq, &entry, 1, NULL, PATIENCE) == -FI_EAVAIL);
    CHECK(fi_cq_readerr(side.cq, &entry, 0) == 1);
    return entry;
}

static inline int is_empty(struct side side) {
    struct fi_cq_tagged_entry entry;
    return fi_cq_sread(side.cq, &entry, 1, NULL, 20) == -FI_EAGAIN;
}
