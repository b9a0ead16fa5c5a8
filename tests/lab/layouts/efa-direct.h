/* specs/efa-direct.toml in the terms of Linux's header. */
#include "../nic/efa_header.h"
#include "probe.h"

#define SEND e->data.sgl[0]
#define REMOTE e->data.rdma_req.remote_mem
#define LOCAL e->data.rdma_req.local_mem[0]

ENTRY(request, struct efa_io_tx_wqe)
FIELD(request, id, e->meta.req_id)
FIELD(request, operation, GET(e->meta.ctrl1, TX_META_DESC_OP_TYPE))
FIELD(request, is_inline, GET(e->meta.ctrl1, TX_META_DESC_INLINE_MSG))
FIELD(request, marker, GET(e->meta.ctrl1, TX_META_DESC_META_DESC))
FIELD(request, phase, GET(e->meta.ctrl2, TX_META_DESC_PHASE))
FIELD(request, first, GET(e->meta.ctrl2, TX_META_DESC_FIRST))
FIELD(request, last, GET(e->meta.ctrl2, TX_META_DESC_LAST))
FIELD(request, signalled, GET(e->meta.ctrl2, TX_META_DESC_COMP_REQ))
FIELD(request, queue_pair, e->meta.dest_qp_num)
FIELD(request, count, e->meta.length)
FIELD(request, handle, e->meta.ah)
FIELD(request, qkey, e->meta.qkey)
BYTES(request, inline, offsetof(request_t, data.inline_data), EFA_IO_TX_DESC_INLINE_MAX_SIZE)
FIELD(request, send_length, SEND.length)
FIELD(request, send_key, GET(SEND.lkey, TX_BUF_DESC_LKEY))
FIELD(request, send_address, ADDRESS(SEND))
FIELD(request, remote_length, REMOTE.length)
FIELD(request, remote_key, REMOTE.rkey)
FIELD(request, remote_address, ADDRESS(REMOTE))
FIELD(request, local_length, LOCAL.length)
FIELD(request, local_key, GET(LOCAL.lkey, TX_BUF_DESC_LKEY))
FIELD(request, local_address, ADDRESS(LOCAL))

ENTRY(receive, struct efa_io_rx_desc)
FIELD(receive, address, ADDRESS(*e))
FIELD(receive, id, e->req_id)
FIELD(receive, length, e->length)
FIELD(receive, key, GET(e->lkey_ctrl, RX_DESC_LKEY))
FIELD(receive, first, GET(e->lkey_ctrl, RX_DESC_FIRST))
FIELD(receive, last, GET(e->lkey_ctrl, RX_DESC_LAST))

ENTRY(completion, struct efa_io_rx_cdesc)
FIELD(completion, id, e->common.req_id)
FIELD(completion, status, e->common.status)
FIELD(completion, phase, GET(e->common.flags, CDESC_COMMON_PHASE))
FIELD(completion, queue, GET(e->common.flags, CDESC_COMMON_Q_TYPE))
FIELD(completion, length, e->length)

VALUE(operation, send, EFA_IO_SEND)
VALUE(operation, read, EFA_IO_RDMA_READ)
VALUE(operation, write, EFA_IO_RDMA_WRITE)

VALUE(queue, send, EFA_IO_SEND_QUEUE)
VALUE(queue, receive, EFA_IO_RECV_QUEUE)

VALUE(status, ok, EFA_IO_COMP_STATUS_OK)
VALUE(status, flushed, EFA_IO_COMP_STATUS_FLUSHED)
VALUE(status, bad_remote_address, EFA_IO_COMP_STATUS_REMOTE_ERROR_BAD_ADDRESS)
VALUE(status, aborted, EFA_IO_COMP_STATUS_REMOTE_ERROR_ABORT)
VALUE(status, bad_destination, EFA_IO_COMP_STATUS_REMOTE_ERROR_BAD_DEST_QPN)
VALUE(status, receiver_not_ready, EFA_IO_COMP_STATUS_REMOTE_ERROR_RNR)
VALUE(status, receiver_too_short, EFA_IO_COMP_STATUS_REMOTE_ERROR_BAD_LENGTH)
VALUE(status, stopped_answering, EFA_IO_COMP_STATUS_LOCAL_ERROR_UNRESP_REMOTE)
VALUE(status, unknown_to_peer, STATUS_UNKNOWN_PEER)
VALUE(status, never_answered, STATUS_UNREACHABLE)

/* An entry of Tautline's own, which no device reads. */
#define entry_iface_address(size) pass_over("iface_address", "it is Tautline's own")
#define bytes_iface_address__gid(...)
#define field_iface_address__queue_pair(...)
#define field_iface_address__max_packet(...)

UNCHECKED_REGISTER(send_page, posted, "the comparison with libefa covers it")
UNCHECKED_REGISTER(receive_page, posted, "the comparison with libefa covers it")
UNCHECKED_REGISTER(completion_page, consumed, "the comparison with libefa covers it")
