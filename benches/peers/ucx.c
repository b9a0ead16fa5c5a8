/* UCP's tag interface. A transport is a list for UCX's TLS setting, such as "sm" or "tcp". */
#include "library.h"

#include <err.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

static struct {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h other;
    ucs_status_ptr_t open[STREAM_DEPTH + 1];
    size_t open_count;
    ucp_mem_h window;
    ucp_rkey_h key;
    uint64_t base;
    bool has_puts;
} ucx;

static const ucp_request_param_t no_options = {0};

static void must(const char *action, ucs_status_t status) {
    if (status != UCS_OK)
        errx(1, "UCX cannot %s: %s", action, ucs_status_string(status));
}

void library_start(const char *transport, size_t longest, struct address *own, enum needs needs) {
    (void)longest;
    ucp_config_t *config;
    must("read its settings", ucp_config_read(NULL, NULL, &config));
    must("choose the transport", ucp_config_modify(config, "TLS", transport));
    if (!getenv("NAMESPACES"))
        must("choose loopback", ucp_config_modify(config, "NET_DEVICES", "lo"));
    const ucp_params_t tags = {
        .field_mask = UCP_PARAM_FIELD_FEATURES,
        .features = UCP_FEATURE_TAG | (needs >= ONE_SIDED ? UCP_FEATURE_RMA : 0) |
                    (needs >= ATOMICS ? UCP_FEATURE_AMO64 : 0),
    };
    must("start", ucp_init(&tags, config, &ucx.context));
    ucp_config_release(config);

    const ucp_worker_params_t unlocked = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
        .thread_mode = UCS_THREAD_MODE_SINGLE,
    };
    must("make a worker", ucp_worker_create(ucx.context, &unlocked, &ucx.worker));

    ucp_worker_attr_t found = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    must("give its address", ucp_worker_query(ucx.worker, &found));
    if (found.address_length > sizeof own->bytes)
        errx(1, "UCX's address of %zu bytes is too long", found.address_length);
    memcpy(own->bytes, found.address, found.address_length);
    ucp_worker_release_address(ucx.worker, found.address);
}

void library_connect(const struct address *other) {
    const ucp_ep_params_t target = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
        .address = (const ucp_address_t *)other->bytes,
    };
    must("connect", ucp_ep_create(ucx.worker, &target, &ucx.other));
}

void library_stop(void) {
    if (ucx.key)
        ucp_rkey_destroy(ucx.key);
    if (ucx.window)
        ucp_mem_unmap(ucx.context, ucx.window);
    ucp_worker_destroy(ucx.worker);
    ucp_cleanup(ucx.context);
}

/* An operation that finished at once gives no request. */
static void remember(ucs_status_ptr_t outcome) {
    if (UCS_PTR_IS_PTR(outcome))
        ucx.open[ucx.open_count++] = outcome;
    else
        must("post an operation", UCS_PTR_STATUS(outcome));
}

void library_post_send(const void *message, size_t length, uint64_t tag) {
    remember(ucp_tag_send_nbx(ucx.other, message, length, tag, &no_options));
}

void library_post_receive(void *buffer, size_t length, uint64_t tag) {
    remember(ucp_tag_recv_nbx(ucx.worker, buffer, length, tag, UINT64_MAX, &no_options));
}

void library_poll(void) { ucp_worker_progress(ucx.worker); }

void library_drain(void) {
    /* A put's own end says only that its source is free. */
    if (ucx.has_puts)
        remember(ucp_ep_flush_nbx(ucx.other, &no_options));
    ucx.has_puts = false;
    for (size_t next = 0; next < ucx.open_count;) {
        ucs_status_t status = ucp_request_check_status(ucx.open[next]);
        if (status == UCS_INPROGRESS) {
            library_poll();
        } else {
            must("finish an operation", status);
            ucp_request_free(ucx.open[next++]);
        }
    }
    ucx.open_count = 0;
}

void *library_open_window(void *memory, size_t length, struct address *own) {
    const ucp_mem_map_params_t wish = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = memory,
        .length = length,
        .flags = memory ? 0 : UCP_MEM_MAP_ALLOCATE,
    };
    ucp_mem_attr_t found = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    must("map a window", ucp_mem_map(ucx.context, &wish, &ucx.window));
    must("find its window", ucp_mem_query(ucx.window, &found));

    void *key;
    size_t key_length;
    must("make a key", ucp_rkey_pack(ucx.context, ucx.window, &key, &key_length));
    if (sizeof ucx.base + key_length > sizeof own->bytes)
        errx(1, "UCX's key of %zu bytes is too long", key_length);
    memcpy(own->bytes, &found.address, sizeof ucx.base);
    memcpy(own->bytes + sizeof ucx.base, key, key_length);
    ucp_rkey_buffer_release(key);
    return found.address;
}

void library_reach_window(const struct address *other) {
    memcpy(&ucx.base, other->bytes, sizeof ucx.base);
    must("read a key", ucp_ep_rkey_unpack(ucx.other, other->bytes + sizeof ucx.base, &ucx.key));
}

void library_post_put(const void *bytes, size_t length, size_t offset) {
    remember(ucp_put_nbx(ucx.other, bytes, length, ucx.base + offset, ucx.key, &no_options));
    ucx.has_puts = true;
}

void library_post_get(void *buffer, size_t length) {
    remember(ucp_get_nbx(ucx.other, buffer, length, ucx.base, ucx.key, &no_options));
}

void library_post_increment(uint64_t *earlier) {
    static const uint64_t one = 1;
    const ucp_request_param_t fetching = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
        .datatype = ucp_dt_make_contig(sizeof one),
        .reply_buffer = earlier,
    };
    remember(ucp_atomic_op_nbx(ucx.other, UCP_ATOMIC_OP_ADD, &one, 1, ucx.base, ucx.key, &fetching));
}
