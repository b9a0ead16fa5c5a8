// HPE's own queue code, the inline functions of cxi_prov_hw.h, as a user of the model.
//
// It shows that the model reads commands and writes events as that code expects, and that the
// stand-in library has the prototypes of libcxi.h. It cannot show how a real NIC behaves.
#include <err.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#include <libcxi.h>

#define VNI 4034
#define SERVICE 7
#define MESSAGES 20000
#define EVENT_BYTES 16384
#define BUFFER (64 << 20)
#define LONGEST 1000
#define KEY 0x1122334455667788

#define MUST(truth) ((truth) ? (void)0 : errx(1, "line %d: %s", __LINE__, #truth))

static struct cxi_eq *events;

// Events must be acknowledged by the caller.
static const union c_event *next_event(void) {
    const union c_event *event;
    while (!(event = cxi_eq_get_event(events)))
        nanosleep(&(struct timespec){.tv_nsec = 10000}, NULL);
    MUST(cxi_event_rc(event) == C_RC_OK && !cxi_eq_get_drops(events));
    return event;
}

static struct cxi_cq *command_queue(struct cxil_lni *interface, uint32_t flags, unsigned profile) {
    struct cxi_cq_alloc_opts options = {.count = 256, .flags = flags, .lcid = profile};
    struct cxi_cq *queue;
    MUST(!cxil_alloc_cmdq(interface, events, &options, &queue));
    cxi_cq_init(queue, (struct cxi_cmd64 *)queue->cmds32, queue->size, queue->wp_addr, 0);
    return queue;
}

static struct cxi_md *pinned(struct cxil_lni *interface, size_t len) {
    void *start = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct cxi_md *memory;
    MUST(!cxil_map(interface, start, len, CXI_MAP_PIN | CXI_MAP_READ | CXI_MAP_WRITE, NULL, &memory));
    return memory;
}

int main(void) {
    struct cxil_dev *device;
    struct cxil_lni *interface;
    struct cxi_cp *profile;
    struct cxil_domain *domain;
    struct cxil_pte *portal;
    struct cxil_pte_map *map;
    MUST(!cxil_open_device(0, &device) && cxil_rh_running(&device->info));
    MUST(!cxil_alloc_lni(device, &interface, SERVICE));
    MUST(!cxil_alloc_cp(interface, VNI, CXI_TC_BEST_EFFORT, CXI_TC_TYPE_DEFAULT, &profile));
    MUST(!cxil_alloc_domain(interface, VNI, C_PID_ANY, &domain));
    struct cxi_md *queue = pinned(interface, EVENT_BYTES), *in = pinned(interface, BUFFER);
    struct cxi_md *out = pinned(interface, LONGEST);
    struct cxi_eq_attr attributes = {
        .queue = (void *)queue->va, .queue_len = EVENT_BYTES, .flags = CXI_EQ_TGT_LONG};
    MUST(!cxil_alloc_evtq(interface, queue, &attributes, NULL, NULL, &events));
    cxi_eq_init(events, attributes.queue, EVENT_BYTES, events->eqn, events->sw_state_addr);
    struct cxi_cq *transmit = command_queue(interface, CXI_CQ_IS_TX, profile->lcid);
    struct cxi_cq *target = command_queue(interface, 0, 0);
    MUST(!cxil_alloc_pte(interface, events, &(struct cxi_pt_alloc_opts){.is_matching = 1}, &portal));
    MUST(!cxil_map_pte(portal, domain, 1, false, &map));

    struct c_target_cmd append = {.command.opcode = C_CMD_TGT_APPEND,
                                  .ptlte_index = portal->ptn,
                                  .lac = in->lac,
                                  .start = in->iova,
                                  .length = BUFFER,
                                  .match_id = CXI_MATCH_ID_ANY,
                                  .match_bits = KEY};
    cxi_target_cmd_setopts(&append, C_LE_OP_PUT | C_LE_MANAGE_LOCAL | C_LE_NO_TRUNCATE);
    struct c_set_state_cmd enable = {.command.opcode = C_CMD_TGT_SETSTATE,
                                     .ptlte_index = portal->ptn,
                                     .ptlte_state = C_PTLTE_ENABLED};
    MUST(!cxi_cq_emit_target(target, &append) && !cxi_cq_emit_target(target, &enable));
    cxi_cq_ring(target);
    MUST(next_event()->hdr.event_type == C_EVENT_LINK);
    MUST(next_event()->hdr.event_type == C_EVENT_STATE_CHANGE);

    union c_fab_addr self;
    uint8_t index, *bytes = (uint8_t *)out->va;
    uint32_t initiator = CXI_MATCH_ID(device->info.pid_bits, domain->pid, device->info.nid);
    cxi_build_dfa(device->info.nid, domain->pid, device->info.pid_bits, 1, &self, &index);
    struct c_cstate_cmd state = {
        .event_send_disable = 1, .index_ext = index, .eq = events->eqn, .initiator = initiator};
    MUST(!cxi_cq_emit_c_state(transmit, &state));
    cxi_cq_ring(transmit);

    for (uint64_t number = 0; number < MESSAGES; number++) {
        size_t len = 1 + random() % (number % 4 ? C_MAX_IDC_PAYLOAD_UNR : LONGEST);
        for (size_t at = 0; at < len; at++)
            bytes[at] = random();
        struct c_idc_msg_hdr message = {
            .dfa = self, .match_bits = KEY, .header_data = ~number, .user_ptr = number};
        struct c_full_dma_cmd put = {.command.opcode = C_CMD_PUT,
                                     .index_ext = index,
                                     .lac = out->lac,
                                     .event_send_disable = 1,
                                     .dfa = self,
                                     .local_addr = CXI_VA_TO_IOVA(out, bytes),
                                     .request_len = len,
                                     .eq = events->eqn,
                                     .initiator = initiator,
                                     .match_bits = KEY,
                                     .header_data = ~number,
                                     .user_ptr = number};
        // The model has the two aligned windows only.
        bool is_aligned = transmit->wp32 % 4 == 0;
        MUST(!(len > C_MAX_IDC_PAYLOAD_UNR ? cxi_cq_emit_dma(transmit, &put)
                                           : cxi_cq_emit_idc_msg(transmit, &message, bytes, len)));
        (is_aligned && number % 3 ? cxi_cq_ll_ring : cxi_cq_ring)(transmit);
        for (int seen = 0; seen < 2; seen++) {
            const union c_event *event = next_event();
            if (event->hdr.event_type == C_EVENT_ACK) {
                MUST(event->init_short.user_ptr == number && event->init_short.mlength == len);
                continue;
            }
            const struct c_event_target_long *arrival = &event->tgt_long;
            MUST(arrival->event_type == C_EVENT_PUT && arrival->header_data == ~number);
            MUST(arrival->mlength == len && arrival->initiator.initiator.process == initiator);
            MUST(!memcmp((void *)(arrival->start - in->iova + in->va), bytes, len));
        }
        cxi_eq_ack_events(events);
    }
    MUST(!cxil_invalidate_pte_le(portal, 0, C_PTL_LIST_PRIORITY));
    MUST(!cxil_unmap_pte(map) && !cxil_destroy_pte(portal) && !cxil_destroy_cmdq(target));
    MUST(!cxil_destroy_cmdq(transmit) && !cxil_destroy_evtq(events));
    MUST(!cxil_unmap(out) && !cxil_unmap(in) && !cxil_unmap(queue));
    MUST(!cxil_destroy_domain(domain) && !cxil_destroy_cp(profile) && !cxil_destroy_lni(interface));
    cxil_close_device(device);
}
