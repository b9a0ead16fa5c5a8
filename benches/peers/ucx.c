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
} ucx;

static const ucp_request_param_t no_options = {0};

static void must(const char *action, ucs_status_t status) {
    if (status != UCS_OK)
        errx(1, "UCX cannot %s: %s", action, ucs_status_string(status));
}

void library_start(const char *transport, size_t longest, struct address *own) {
    (void)longest;
    ucp_config_t *config;
    must("read its settings", ucp_config_read(NULL, NULL, &config));
    must("choose the transport", ucp_config_modify(config, "TLS", transport));
    if (!getenv("NAMESPACES"))
        must("choose loopback", ucp_config_modify(config, "NET_DEVICES", "lo"));
    const ucp_params_t tags = {
        .field_mask = UCP_PARAM_FIELD_FEATURES,
        .features = UCP_FEATURE_TAG,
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

void library_post_send(const void *message, size_t length) {
    remember(ucp_tag_send_nbx(ucx.other, message, length, MESSAGE_TAG, &no_options));
}

void library_post_receive(void *buffer, size_t length) {
    remember(ucp_tag_recv_nbx(ucx.worker, buffer, length, MESSAGE_TAG, UINT64_MAX, &no_options));
}

void library_poll(void) { ucp_worker_progress(ucx.worker); }

void library_drain(void) {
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
