/* An EFA on which every client is. It has SRD queue pairs, whose rings are in the device's memory. */
#include "model.h"

#include <rdma/efa-abi.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "efa_header.h"
#include "wire.h"

#define PAGE 4096
#define MAX_PACKET 8928
#define MAX_BATCH 16
#define HANDLE_NUMBER 0x77
/* The completion queue's doorbell, as rdma-core's efa_io_regs_defs.h has it. */
#define ARM BIT(31)
#define EVENTS(doorbell) ((doorbell) >> 29 & 3)
/* An outcome beside the statuses. */
#define LATER -1

/* A request that the device has fetched. It runs, and some time after that it completes. */
struct request {
  struct efa_io_tx_wqe entry;
  int status;
};

static bool has_events(void) { return options.generation >= 2; }

static uint64_t allocate(struct client *client, size_t size) {
  size_t start = client->allocated;
  client->allocated += (size + PAGE - 1) / PAGE * PAGE;
  REQUIRE(client->allocated <= DEVICE_MEMORY, "the device's memory is used up");
  return start;
}

static void *slot(const struct object *owner, const struct ring *ring, uint32_t index) {
  return owner->client->memory + ring->start + (size_t)(index % ring->entries) * ring->stride;
}

static _Atomic uint32_t *doorbell(const struct object *owner, const struct ring *ring) {
  return (_Atomic uint32_t *)(owner->client->memory + ring->record);
}

void nic_context(struct client *client, struct vendor vendor) {
  allocate(client, PAGE);
  *(struct efa_ibv_alloc_ucontext_resp *)vendor.reply = (struct efa_ibv_alloc_ucontext_resp){
      .cmds_supp_udata_mask = EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE | EFA_USER_CMDS_SUPP_UDATA_CREATE_AH,
      .sub_cqs_per_cq = 1, .inline_buf_size = EFA_IO_TX_DESC_INLINE_MAX_SIZE,
      .max_llq_size = 1 << 18, .max_tx_batch = MAX_BATCH, .min_sq_wr = 32};
}

void nic_describe(struct ib_uverbs_query_device_resp *device, struct vendor vendor) {
  const unsigned second = EFA_QUERY_DEVICE_CAPS_RDMA_READ | EFA_QUERY_DEVICE_CAPS_RNR_RETRY |
                          EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS;
  device->vendor_part_id = 0xefa0 + options.generation - 1;
  *(struct efa_ibv_ex_query_device_resp *)vendor.reply = (struct efa_ibv_ex_query_device_resp){
      .max_sq_wr = 4096, .max_rq_wr = 32768, .max_sq_sge = 2, .max_rq_sge = 3,
      .max_rdma_size = options.generation >= 2 ? MAX_TRANSFER : 0,
      .device_caps = (options.generation >= 2) * second | (options.generation >= 3) * EFA_QUERY_DEVICE_CAPS_RDMA_WRITE};
}

void nic_describe_port(struct ib_uverbs_query_port_resp *port) { port->max_msg_sz = MAX_PACKET; }

static struct ring new_ring(struct client *client, uint32_t size, uint32_t stride) {
  uint64_t start = allocate(client, size);
  return (struct ring){start, allocate(client, PAGE), size / stride, stride, 0, 0};
}

void nic_create(struct object *made, struct vendor vendor) {
  if (made->kind == HANDLE) {
    ((struct efa_ibv_create_ah_resp *)vendor.reply)->efa_address_handle = HANDLE_NUMBER;
  } else if (made->kind == COMPLETIONS) {
    uint32_t stride = ((const struct efa_ibv_create_cq *)vendor.command)->cq_entry_size;
    struct ring ring = made->cq.ring = new_ring(made->client, made->cq.ring.entries * stride, stride);
    *(struct efa_ibv_create_cq_resp *)vendor.reply = (struct efa_ibv_create_cq_resp){
        .comp_mask = has_events() ? EFA_CREATE_CQ_RESP_DB_OFF : 0, .q_mmap_key = ring.start,
        .q_mmap_size = ring.entries * stride, .cq_idx = NUMBER(made), .db_mmap_key = ring.record};
  } else if (made->kind == PAIR) {
    const struct efa_ibv_create_qp *in = vendor.command;
    struct ring sq = made->qp.sq = new_ring(made->client, in->sq_ring_size, sizeof(struct efa_io_tx_wqe));
    struct ring rq = made->qp.rq = new_ring(made->client, in->rq_ring_size, sizeof(struct efa_io_rx_desc));
    made->qp.requests = calloc(sq.entries, sizeof(struct request));
    /* The driver's default is to try for ever, where the device can try again at all. */
    made->qp.set.rnr_retry = options.generation >= 2 ? 7 : 0;
    *(struct efa_ibv_create_qp_resp *)vendor.reply = (struct efa_ibv_create_qp_resp){
        .rq_mmap_key = rq.start, .rq_mmap_size = in->rq_ring_size, .rq_db_mmap_key = rq.record,
        .sq_db_mmap_key = sq.record, .llq_desc_mmap_key = sq.start};
  }
}

/* Reads how far the client has filled a ring, and returns by how much that has grown. */
static uint32_t refresh(struct object *qp, struct ring *ring, uint32_t in_flight) {
  uint32_t more = (uint16_t)(atomic_load(doorbell(qp, ring)) - ring->announced);
  ring->announced += more;
  REQUIRE(ring->announced - ring->done + in_flight <= ring->entries,
          "overrun of a ring of %u on queue pair %u", ring->entries, NUMBER(qp));
  return more;
}

/* Writes a completion, its phase last. */
static void complete(struct object *qp, struct object *cq, struct efa_io_rx_cdesc entry) {
  struct ring *ring = &cq->cq.ring;
  REQUIRE(!has_events() || (uint16_t)(ring->done - atomic_load(doorbell(cq, ring))) < ring->entries,
          "overrun of completion queue %u", NUMBER(cq));
  struct efa_io_rx_cdesc *place = slot(cq, ring, ring->done);
  uint8_t flags = entry.common.flags | PUT(!(ring->done++ & ring->entries), CDESC_COMMON_PHASE);
  entry.common.flags = place->common.flags;
  entry.common.qp_num = NUMBER(qp);
  *place = entry;
  atomic_store((_Atomic uint8_t *)&place->common.flags, flags);
  raise_event(cq);
}

static bool has_handle(const struct client *client) {
  EACH(handle, HANDLE) if (handle->client == client) return true;
  return false;
}

static uint64_t local(struct object *qp, struct efa_io_tx_buf_desc buffer, unsigned access) {
  return translate_local(qp->client, buffer.lkey, ADDRESS(buffer), buffer.length, access);
}

static int send_packet(struct object *qp, const struct efa_io_tx_wqe *entry, struct object *peer) {
  struct ring *ring = &peer->qp.rq;
  refresh(peer, ring, 0);
  if (ring->done == ring->announced || happens(options.faults))
    return qp->qp.set.rnr_retry == 7 ? LATER : EFA_IO_COMP_STATUS_REMOTE_ERROR_RNR;

  char packet[MAX_PACKET];
  bool is_inline = GET(entry->meta.ctrl1, TX_META_DESC_INLINE_MSG);
  unsigned pieces = is_inline ? 0 : entry->meta.length;
  uint32_t length = is_inline ? entry->meta.length : 0;
  REQUIRE(length <= sizeof entry->data.inline_data && pieces <= EFA_IO_TX_DESC_NUM_BUFS,
          "a send of %u bytes or pieces is too long", entry->meta.length);
  memcpy(packet, entry->data.inline_data, length);
  for (const struct efa_io_tx_buf_desc *piece = entry->data.sgl; piece < entry->data.sgl + pieces; piece++) {
    REQUIRE(length + piece->length <= MAX_PACKET, "a send of %u bytes is too long", length + piece->length);
    dma_read(qp->client, local(qp, *piece, 0), packet + length, piece->length);
    length += piece->length;
  }
  if (qp->client->is_dead) return LATER;

  struct efa_io_rx_desc buffer = *(struct efa_io_rx_desc *)slot(peer, ring, ring->done++), shown = buffer;
  shown.req_id = 0;
  trace("receive", &shown, sizeof shown);
  REQUIRE(GET(buffer.lkey_ctrl, RX_DESC_FIRST) && GET(buffer.lkey_ctrl, RX_DESC_LAST), "a receive is not whole");
  uint64_t target = translate_local(peer->client, GET(buffer.lkey_ctrl, RX_DESC_LKEY), ADDRESS(buffer),
                                    buffer.length, IBV_ACCESS_LOCAL_WRITE);
  bool fits = length <= buffer.length;
  if (fits) dma_write(peer->client, target, packet, length);
  complete(peer, peer->qp.receive_cq, (struct efa_io_rx_cdesc){
      .common = {buffer.req_id, fits ? EFA_IO_COMP_STATUS_OK : EFA_IO_COMP_STATUS_LOCAL_ERROR_BAD_LENGTH,
                 PUT(EFA_IO_RECV_QUEUE, CDESC_COMMON_Q_TYPE), 0},
      .length = length, .ah = has_handle(peer->client) ? HANDLE_NUMBER : 0xffff, .src_qp_num = NUMBER(qp)});
  return fits ? EFA_IO_COMP_STATUS_OK : EFA_IO_COMP_STATUS_REMOTE_ERROR_BAD_LENGTH;
}

static int access_memory(struct object *qp, const struct efa_io_tx_wqe *entry, struct object *peer) {
  unsigned operation = GET(entry->meta.ctrl1, TX_META_DESC_OP_TYPE);
  bool is_read = operation == EFA_IO_RDMA_READ;
  REQUIRE(is_read ? options.generation >= 2 : operation == EFA_IO_RDMA_WRITE && options.generation >= 3,
          "this generation has no operation %u", operation);
  struct efa_io_remote_mem_addr remote = entry->data.rdma_req.remote_mem;
  struct efa_io_tx_buf_desc buffer = entry->data.rdma_req.local_mem[0];
  REQUIRE(entry->meta.length == 1 && remote.length == buffer.length, "the lengths of an RDMA differ");
  uint64_t here = local(qp, buffer, is_read ? IBV_ACCESS_LOCAL_WRITE : 0);
  if (!has_handle(peer->client) || happens(options.rdma_faults)) return STATUS_UNKNOWN_PEER;
  uint64_t there = translate(peer->client, remote.rkey, ADDRESS(remote), remote.length,
                             is_read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE);
  if (!there) return EFA_IO_COMP_STATUS_REMOTE_ERROR_BAD_ADDRESS;
  if (is_read) dma_copy(qp->client, here, peer->client, there, remote.length);
  else dma_copy(peer->client, there, qp->client, here, remote.length);
  return peer->client->is_dead ? EFA_IO_COMP_STATUS_REMOTE_ERROR_ABORT : EFA_IO_COMP_STATUS_OK;
}

static int run(struct object *qp, const struct efa_io_tx_wqe *entry) {
  if (qp->client->is_dead) return LATER;
  REQUIRE(entry->meta.ah == HANDLE_NUMBER && has_handle(qp->client), "bad address handle %#x", entry->meta.ah);
  struct object *peer = find(PAIR, entry->meta.dest_qp_num);
  if (!peer || peer->client->is_dead || peer->qp.state < IBV_QPS_RTR || peer->qp.set.qkey != entry->meta.qkey)
    return EFA_IO_COMP_STATUS_REMOTE_ERROR_BAD_DEST_QPN;
  bool is_send = GET(entry->meta.ctrl1, TX_META_DESC_OP_TYPE) == EFA_IO_SEND;
  return (is_send ? send_packet : access_memory)(qp, entry, peer);
}

static bool is_written(const struct object *qp, uint32_t index) {
  const struct efa_io_tx_meta_desc *meta = slot(qp, &qp->qp.sq, index);
  return GET(meta->ctrl1, TX_META_DESC_META_DESC) &&
         GET(meta->ctrl2, TX_META_DESC_PHASE) == !!(index & qp->qp.sq.entries);
}

static void fetch(struct object *qp) {
  struct ring *ring = &qp->qp.sq;
  uint32_t batch = refresh(qp, ring, qp->qp.in_flight);
  /* A running client can ring again before the model has looked. */
  REQUIRE(!options.is_stepped || batch <= MAX_BATCH, "a doorbell for %u requests at once", batch);
  if (batch) trace("doorbell", &(uint16_t){ring->announced}, 2);
  for (; ring->done != ring->announced; ring->done++) {
    struct efa_io_tx_wqe entry = *(struct efa_io_tx_wqe *)slot(qp, ring, ring->done);
    const unsigned whole = PUT(1, TX_META_DESC_FIRST) | PUT(1, TX_META_DESC_LAST) | PUT(1, TX_META_DESC_COMP_REQ);
    REQUIRE(qp->qp.state == IBV_QPS_RTS && is_written(qp, ring->done) && (entry.meta.ctrl2 & whole) == whole,
            "request %u of queue pair %u has bad flags %02x %02x", ring->done, NUMBER(qp), entry.meta.ctrl1,
            entry.meta.ctrl2);
    ((struct request *)qp->qp.requests)[qp->qp.in_flight++] = (struct request){entry, LATER};
    /* A request's id is the driver's own choice. */
    entry.meta.req_id = 0;
    trace("request", &entry, sizeof entry);
  }
}

/* Takes each request in flight a step further or, when reordering, about every second one. */
static bool advance(struct object *qp) {
  struct request *requests = qp->qp.requests;
  bool moved = false;
  unsigned kept = 0, stays = options.reorders ? 50 : 0;
  for (unsigned index = 0; index < qp->qp.in_flight; index++) {
    struct request request = requests[index];
    if (request.status == LATER) {
      if (happens(stays)) moved = true;
      else request.status = run(qp, &request.entry);
    }
    moved |= request.status != LATER;
    if (request.status == LATER || happens(stays)) {
      requests[kept++] = request;
      continue;
    }
    uint8_t flags = PUT(EFA_IO_SEND_QUEUE, CDESC_COMMON_Q_TYPE) |
                    PUT(GET(request.entry.meta.ctrl1, TX_META_DESC_OP_TYPE), CDESC_COMMON_OP_TYPE);
    complete(qp, qp->qp.send_cq, (struct efa_io_rx_cdesc){.common = {request.entry.meta.req_id, request.status, flags, 0}});
  }
  qp->qp.in_flight = kept;
  return moved;
}

/* A request for an event counts if it knows how many there have been. */
static void hear_arming(struct object *cq) {
  _Atomic uint32_t *place = doorbell(cq, &cq->cq.ring);
  uint32_t value = atomic_load(place) & ARM ? atomic_fetch_and(place, ~ARM) : 0;
  if (!(value & ARM)) return;
  trace("arm", &value, sizeof value);
  if (EVENTS(value) != cq->cq.events % 4) return;
  cq->cq.is_armed = true;
  if ((uint16_t)(value - cq->cq.ring.done)) raise_event(cq);
}

bool nic_work(void) {
  bool moved = false;
  EACH(cq, COMPLETIONS) hear_arming(cq);
  EACH(qp, PAIR) {
    fetch(qp);
    moved |= advance(qp);
  }
  return moved;
}

void nic_check_doorbells(bool is_settled) {
  EACH(qp, PAIR) check_rung(qp, is_written(qp, qp->qp.sq.announced), is_settled);
}
