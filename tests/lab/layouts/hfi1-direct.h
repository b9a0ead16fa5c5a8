/* specs/hfi1-direct.toml in the terms of the kernel's and libpsm2's headers. With DRIVER_SOURCE
 * defined, the constants of the hfi1 driver's source must have been included too. */
#include <endian.h>
#include <hfi1diag/opa_user.h>
#include <rdma/hfi/hfi1_user.h>

#define REGISTER_FIELDS
#include "probe.h"

#define PSM2(word, name) ((word) >> HFI_##name##_SHIFT & HFI_##name##_MASK)
#define DRIVER(word, name) ((word) >> name##_SHIFT & name##_MASK)
#define PBC(e) (le16toh((e)->pbc[0]) | (uint32_t)le16toh((e)->pbc[1]) << 16)
#define SOFTWARE offsetof(struct hfi1_pkt_header, kdeth.swdata)

#ifdef DRIVER_SOURCE
#define DRIVER_FIELD FIELD
#else
#define DRIVER_FIELD(entry, field, read) UNCHECKED_FIELD(entry, field, "only in the driver's source")
#endif

VALUE(ioctl, assign_context, HFI1_IOCTL_ASSIGN_CTXT)
VALUE(ioctl, context_info, HFI1_IOCTL_CTXT_INFO)
VALUE(ioctl, base_info, HFI1_IOCTL_USER_INFO)
VALUE(ioctl, acknowledge_events, HFI1_IOCTL_ACK_EVENT)
VALUE(ioctl, set_partition_key, HFI1_IOCTL_SET_PKEY)
VALUE(ioctl, reset_context, HFI1_IOCTL_CTXT_RESET)
VALUE(interface, major, HFI1_USER_SWMAJOR)
VALUE(interface, minor, HFI1_USER_SWMINOR)
VALUE(partition, application, HFI_DEFAULT_P_KEY)
VALUE(next_header, base_transport, HFI_LRH_BTH)
VALUE(receive_type, eager, RCVHQ_RCV_TYPE_EAGER)
/* No header has these. libpsm2 sends this version, and libfabric's opx expects this chip. */
VALUE(kdeth, current, 1)
VALUE(chip, opa100, 3)
OWN_VALUE(opcode, tautline)

ENTRY(assignment, struct hfi1_user_info)
FIELD(assignment, minor, e->userversion % (1u << HFI1_SWMAJOR_SHIFT))
FIELD(assignment, major, e->userversion >> HFI1_SWMAJOR_SHIFT)

ENTRY(context_info, struct hfi1_ctxt_info)
FIELD(context_info, tail_in_memory, !!(e->runtime_flags & HFI1_CAP_DMA_RTAIL))
FIELD(context_info, eager_size, e->rcvegr_size)
FIELD(context_info, context, e->ctxt)
FIELD(context_info, credits, e->credits)
FIELD(context_info, eager_buffers, e->egrtids)
FIELD(context_info, headers, e->rcvhdrq_cnt)
FIELD(context_info, header_size, e->rcvhdrq_entsize)

ENTRY(base_info, struct hfi1_base_info)
DRIVER_FIELD(base_info, chip, DRIVER(e->hw_version, CCE_REVISION_SW))
FIELD(base_info, job_key, e->jkey)
FIELD(base_info, queue_pair, e->bthqp)
FIELD(base_info, credits, e->sc_credits_addr)
FIELD(base_info, first_blocks, e->pio_bufbase_sop)
FIELD(base_info, blocks, e->pio_bufbase)
FIELD(base_info, headers, e->rcvhdr_bufbase)
FIELD(base_info, eager, e->rcvegr_bufbase)
FIELD(base_info, registers, e->user_regbase)
FIELD(base_info, events, e->events_bufbase)
FIELD(base_info, status, e->status_bufbase)

ENTRY(packet, struct hfi1_pkt_header)
FIELD(packet, block_dwords, PSM2(PBC(e), PBC_LENGTHDWS))
FIELD(packet, lane, PSM2(PBC(e), PBC_VL))
FIELD(packet, return_credits, PBC(e) >> HFI_PBC_CREDITRETURN_SHIFT & 1)
FIELD(packet, class_high, PBC(e) >> HFI_PBC_DCINFO_SHIFT & 1)
FIELD(packet, class_low, PSM2(be16toh(e->lrh[0]), LRH_SC))
FIELD(packet, next_header, be16toh(e->lrh[0]) & 3)
FIELD(packet, to_lid, be16toh(e->lrh[1]))
FIELD(packet, wire_dwords, be16toh(e->lrh[2]) & HFI_LRH_PKTLEN_MASK)
FIELD(packet, from_lid, be16toh(e->lrh[3]))
FIELD(packet, opcode, PSM2(be32toh(e->bth[0]), BTH_OPCODE))
FIELD(packet, partition_key, (uint16_t)be32toh(e->bth[0]))
FIELD(packet, queue_pair, PSM2(be32toh(e->bth[1]), BTH_QP))
FIELD(packet, to_context, (uint8_t)be32toh(e->bth[1]))
FIELD(packet, from_context, (uint8_t)(be32toh(e->bth[2]) >> 16))
FIELD(packet, body_len, (uint16_t)be32toh(e->bth[2]))
FIELD(packet, version, PSM2(le32toh(e->kdeth.ver_tid_offset), KHDR_KVER))
FIELD(packet, job_key, le16toh(e->kdeth.jkey))
BYTES(packet, header, SOFTWARE, 20)
BYTES(packet, short_body, SOFTWARE + 20, sizeof(struct hfi1_pkt_header) - SOFTWARE - 20)

/* libpsm2 counts in each half of the word. */
ENTRY(receipt, uint64_t)
DRIVER_FIELD(receipt, wire_dwords, DRIVER(*e, RHF_PKT_LEN))
DRIVER_FIELD(receipt, kind, DRIVER(*e, RHF_RCV_TYPE))
FIELD(receipt, has_payload, PSM2(*e, RHF_USE_EGRBFR))
FIELD(receipt, eager_index, PSM2(*e, RHF_EGRBFR_INDEX))
FIELD(receipt, sequence, PSM2(*e, RHF_SEQ))
FIELD(receipt, eager_block, PSM2(*e >> 32, RHF_EGRBFR_OFFSET))
FIELD(receipt, header_dword, PSM2(*e >> 32, RHF_HDRQ_OFFSET))
FIELD(receipt, no_buffer, !!(*e >> 32 & HFI_RHF_TIDERR))
DRIVER_FIELD(receipt, errors, (*e & RHF_ERROR_SMASK) / RHF_K_HDR_LEN_ERR)

OWN_ENTRY(iface_address)
OWN_FIELD(iface_address, lid)
OWN_FIELD(iface_address, context)
OWN_FIELD(iface_address, job_key)
OWN_FIELD(iface_address, partition_key)
OWN_FIELD(iface_address, max_body)

REGISTER(user, header_head, ur_rcvhdrhead * 8, 8)
ENTRY(user_header_head, uint64_t)
DRIVER_FIELD(user_header_head, value, DRIVER(*e, RCV_HDR_HEAD_HEAD))
DRIVER_FIELD(user_header_head, packets_per_interrupt, DRIVER(*e, RCV_HDR_HEAD_COUNTER))
REGISTER(user, eager_head, ur_rcvegrindexhead * 8, 8)

REGISTER(credit, word, 0, 8)
ENTRY(credit_word, uint64_t)
DRIVER_FIELD(credit_word, freed, DRIVER(*e, CR_COUNTER))
DRIVER_FIELD(credit_word, halted, DRIVER(*e, CR_STATUS))

REGISTER(event, word, 0, 8)
ENTRY(event_word, uint64_t)
FIELD(event_word, frozen, !!(*e & HFI1_EVENT_FROZEN))

REGISTER(status, device, offsetof(struct hfi1_status, dev), 8)
ENTRY(status_device, uint64_t)
FIELD(status_device, failed, !!(*e & HFI1_STATUS_HWERROR))
