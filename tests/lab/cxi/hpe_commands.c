// The commands that HPE's cxi_send_lat, cxi_write_bw and cxi_read_bw use and cxi-direct does not:
// transfers without matching, and counters. It needs HPE's headers.
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <libcxi.h>

#include "nic.h"

// A counter has its interface's number, and at most one event that waits for it.
static struct counter {
    uint64_t successes, threshold;
    struct object *queue;
} counters[OBJECTS];

static void trigger(struct counter *counter) {
    if (!counter->queue || counter->successes < counter->threshold)
        return;
    count("triggered_events");
    event_post(counter->queue, (uint8_t[event_size]){0}, event_size, C_EVENT_TRIGGERED_OP, code_ok);
    counter->queue = NULL;
}

// These transfers do not name their initiator.
static uint64_t initiator_of(const struct object *queue) {
    EACH(domain, DOMAIN) {
        if (domain->file == queue->file)
            return CXI_MATCH_ID(PID_BITS, domain->network.pid, NID(domain->file->unit));
    }
    return 0;
}

// Serves a request whose success leaves no event, and is counted if `counter` is given.
static void serve(struct request *request, union c_fab_addr to, struct counter *counter) {
    request->nid = to.unicast.nid;
    request->endpoint = to.unicast.endpoint_defined;
    request->initiator = initiator_of(request->queue);
    unsigned code = portal_serve(request);
    if (code != code_ok)
        return violation("a transfer without matching ended with code %u", code);
    if (counter)
        counter->successes++, trigger(counter);
}

static void put_inline(struct object *queue, const struct c_idc_hdr *put) {
    const struct c_cstate_cmd *state = (void *)queue->commands.state;
    if (!queue->commands.has_state || !state->event_success_disable || put->length < sizeof *put)
        return violation("an inline put has no state, or wants an event");
    struct request request = {
        .queue = queue, .opcode = opcode_put, .index = state->index_ext,
        .remote_offset = put->remote_offset, .len = put->length - sizeof *put,
        .bytes = (void *)(put + 1), .is_inline = true};
    count("inline_puts");
    serve(&request, put->dfa, state->event_ct_ack ? &counters[state->ct] : NULL);
}

static void transfer(struct object *queue, const struct c_nomatch_dma_cmd *command) {
    bool is_get = command->command.opcode == C_CMD_NOMATCH_GET;
    struct request request = {
        .queue = queue, .opcode = is_get ? opcode_get : opcode_put, .index = command->index_ext,
        .remote_offset = command->remote_offset, .len = command->request_len};
    uint64_t address = translate(queue->file, command->lac, command->local_addr, request.len,
                                 is_get ? map_flag_write : map_flag_read);
    if (!address || !command->event_success_disable)
        return violation("a transfer lies outside registered memory, or wants an event");
    request.bytes = malloc(request.len);
    bool is_counted = is_get ? command->event_ct_reply : command->event_ct_ack;
    if (!is_get)
        dma(queue->file, false, address, request.bytes, request.len);
    serve(&request, command->dfa, NULL);
    if (is_get)
        dma(queue->file, true, address, request.bytes, request.len);
    if (is_counted)
        counters[command->ct].successes++, trigger(&counters[command->ct]);
    free(request.bytes);
}

bool execute_more(struct object *queue, uint8_t *bytes, size_t len) {
    union c_cmdu *command = (void *)bytes;
    unsigned type = command->command.cmd_type, opcode = command->command.opcode;
    if (!queue->commands.transmits) {
        // Without matching, the first buffer takes everything, as one with match bits of 0 does here.
        if (opcode == C_CMD_TGT_APPEND) {
            struct c_target_cmd *append = &command->target;
            append->match_id = match_id_any, append->no_truncate = 1;
            append->ignore_bits = append->unrestricted_end_ro = 0;
        }
        return false;
    }
    if (type == C_CMD_TYPE_IDC && opcode == C_CMD_CSTATE) {
        memcpy(queue->commands.state, bytes, sizeof command->c_state);
        queue->commands.has_state = true;
    } else if (type == C_CMD_TYPE_IDC && opcode == C_CMD_PUT && command->idc_put.idc_header.length <= len) {
        put_inline(queue, &command->idc_put.idc_header);
    } else if (type == C_CMD_TYPE_DMA && (opcode == C_CMD_NOMATCH_PUT || opcode == C_CMD_NOMATCH_GET)) {
        transfer(queue, &command->nomatch_dma);
    } else if (type == C_CMD_TYPE_CT && opcode == C_CMD_CT_TRIG_EVENT) {
        struct counter *counter = &counters[command->ct.trig_ct];
        counter->threshold = command->ct.threshold;
        counter->queue = object_of(queue->file, command->ct.eq, EVENT_QUEUE);
        trigger(counter);
    } else {
        if (type == C_CMD_TYPE_DMA)
            command->full_dma.initiator = initiator_of(queue);
        return false;
    }
    return true;
}
