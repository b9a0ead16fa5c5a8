/* libfabric's tagged interface. A transport is a provider's name, such as "shm" or "udp;ofi_rxd". */
#include "library.h"

#include <arpa/inet.h>
#include <err.h>
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

static struct {
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *table;
    struct fid_cq *queue;
    struct fid_ep *endpoint;
    fi_addr_t other;
    size_t inject_limit;
    /* Scratch space that a provider may demand, one for each operation since the last drain. */
    struct fi_context2 scratch[STREAM_DEPTH + 1];
    size_t started, finished;
    bool has_virtual_addresses;
    struct fid_mr *region;
    struct fi_rma_iov window;
} ofi;

static void must(const char *action, ssize_t status) {
    if (status < 0)
        errx(1, "libfabric cannot %s: %s", action, fi_strerror(-status));
}

/* A provider that uses IP makes one offer for each interface. Ranks in NAMESPACES take the one
 * that joins them, and all others loopback. */
static bool stays_on_this_host(const struct fi_info *offer) {
    const struct sockaddr_in *source = offer->src_addr;
    switch (offer->addr_format) {
    case FI_SOCKADDR:
    case FI_SOCKADDR_IN:
    case FI_SOCKADDR_IN6:
        return source && source->sin_family == AF_INET &&
               (source->sin_addr.s_addr == htonl(INADDR_LOOPBACK)) == !getenv("NAMESPACES");
    default:
        return true;
    }
}

static struct fi_info *best_offer(const char *provider, enum needs needs) {
    struct fi_info *wish = fi_allocinfo(), *offer;
    wish->fabric_attr->prov_name = strdup(provider);
    wish->ep_attr->type = FI_EP_RDM;
    wish->caps = FI_TAGGED | (needs >= ONE_SIDED ? FI_RMA : 0) | (needs >= ATOMICS ? FI_ATOMIC : 0);
    wish->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED;
    wish->domain_attr->threading = FI_THREAD_DOMAIN; /* Lets the provider drop its locks. */
    wish->mode = FI_CONTEXT | FI_CONTEXT2;
    must("find the provider", fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, wish, &offer));
    fi_freeinfo(wish);
    while (offer && !stays_on_this_host(offer))
        offer = offer->next;
    if (!offer)
        errx(1, "libfabric's %s does not offer loopback", provider);
    return offer;
}

void library_start(const char *transport, size_t longest, struct address *own, enum needs needs) {
    (void)longest;
    struct fi_info *offer = best_offer(transport, needs);
    struct fi_av_attr table = {.type = FI_AV_TABLE};
    struct fi_cq_attr queue = {.format = FI_CQ_FORMAT_TAGGED};
    size_t room = sizeof own->bytes;
    ofi.has_virtual_addresses = offer->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
    ofi.inject_limit = offer->tx_attr->inject_size;
    must("open a fabric", fi_fabric(offer->fabric_attr, &ofi.fabric, NULL));
    must("open a domain", fi_domain(ofi.fabric, offer, &ofi.domain, NULL));
    must("open an endpoint", fi_endpoint(ofi.domain, offer, &ofi.endpoint, NULL));
    must("open an address table", fi_av_open(ofi.domain, &table, &ofi.table, NULL));
    must("bind the table", fi_ep_bind(ofi.endpoint, &ofi.table->fid, 0));
    must("open a queue", fi_cq_open(ofi.domain, &queue, &ofi.queue, NULL));
    must("bind the queue", fi_ep_bind(ofi.endpoint, &ofi.queue->fid, FI_SEND | FI_RECV));
    must("enable the endpoint", fi_enable(ofi.endpoint));
    must("give its address", fi_getname(&ofi.endpoint->fid, own->bytes, &room));
}

void library_connect(const struct address *other) {
    if (fi_av_insert(ofi.table, other->bytes, 1, &ofi.other, 0, NULL) != 1)
        errx(1, "libfabric does not accept the other rank's address");
}

void library_stop(void) {
    if (ofi.region)
        fi_close(&ofi.region->fid);
    struct fid *in_order[] = {
        &ofi.endpoint->fid, &ofi.queue->fid, &ofi.table->fid, &ofi.domain->fid, &ofi.fabric->fid,
    };
    for (size_t i = 0; i < sizeof in_order / sizeof in_order[0]; i++)
        fi_close(in_order[i]);
}

void library_poll(void) {
    struct fi_cq_tagged_entry done[STREAM_DEPTH];
    ssize_t count = fi_cq_read(ofi.queue, done, STREAM_DEPTH);
    if (count == -FI_EAGAIN)
        return;
    must("finish an operation", count);
    ofi.finished += count;
}

/* A provider with no room needs to be polled before the next try. */
static bool accepted(ssize_t status) {
    if (status == -FI_EAGAIN) {
        library_poll();
        return false;
    }
    must("post an operation", status);
    return true;
}

void library_post_send(const void *message, size_t length, uint64_t tag) {
    /* Injecting is the fast path: it leaves nothing to complete. */
    void *scratch = length > ofi.inject_limit ? &ofi.scratch[ofi.started++] : NULL;
    ssize_t status;
    do {
        status = scratch
                     ? fi_tsend(ofi.endpoint, message, length, NULL, ofi.other, tag, scratch)
                     : fi_tinject(ofi.endpoint, message, length, ofi.other, tag);
    } while (!accepted(status));
}

void library_post_receive(void *buffer, size_t length, uint64_t tag) {
    void *scratch = &ofi.scratch[ofi.started++];
    ssize_t status;
    do {
        status =
            fi_trecv(ofi.endpoint, buffer, length, NULL, FI_ADDR_UNSPEC, tag, 0, scratch);
    } while (!accepted(status));
}

void library_drain(void) {
    while (ofi.finished != ofi.started)
        library_poll();
    ofi.started = ofi.finished = 0;
}

/* libfabric has no memory of its own to give. */
void *library_open_window(void *memory, size_t length, struct address *own) {
    if (!memory && posix_memalign(&memory, 4096, length))
        errx(1, "cannot allocate %zu bytes", length);
    must("open a window", fi_mr_reg(ofi.domain, memory, length, FI_REMOTE_READ | FI_REMOTE_WRITE, 0,
                                    1, 0, &ofi.region, NULL));
    const struct fi_rma_iov window = {
        .addr = ofi.has_virtual_addresses ? (uintptr_t)memory : 0,
        .key = fi_mr_key(ofi.region),
    };
    memcpy(own->bytes, &window, sizeof window);
    return memory;
}

void library_reach_window(const struct address *other) {
    memcpy(&ofi.window, other->bytes, sizeof ofi.window);
}

void library_post_put(const void *bytes, size_t length, size_t offset) {
    const struct iovec from = {(void *)bytes, length};
    const struct fi_rma_iov to = {ofi.window.addr + offset, length, ofi.window.key};
    const struct fi_msg_rma put = {&from, NULL, 1, ofi.other, &to, 1, &ofi.scratch[ofi.started++], 0};
    while (!accepted(fi_writemsg(ofi.endpoint, &put, FI_COMPLETION | FI_DELIVERY_COMPLETE))) {
    }
}

void library_post_get(void *buffer, size_t length) {
    void *scratch = &ofi.scratch[ofi.started++];
    while (!accepted(fi_read(ofi.endpoint, buffer, length, NULL, ofi.other, ofi.window.addr,
                             ofi.window.key, scratch))) {
    }
}

void library_post_increment(uint64_t *earlier) {
    static const uint64_t one = 1;
    void *scratch = &ofi.scratch[ofi.started++];
    while (!accepted(fi_fetch_atomic(ofi.endpoint, &one, 1, NULL, earlier, NULL, ofi.other,
                                     ofi.window.addr, ofi.window.key, FI_UINT64, FI_SUM, scratch))) {
    }
}
