/* A ConnectX with one InfiniBand port, on which every client is. It has RC and UD queue pairs. */
#include "model.h"

#include <glob.h>
#include <infiniband/mlx5dv.h>
#include <rdma/mlx5-abi.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#define LID 7
#define PAGE 4096
#define UNIT 16
#define MAX_REQUEST 1024
#define GRH 40
/* Where libmlx5 finds its BlueFlame registers, of two halves each. */
#define REGISTER_SIZE 512
#define REGISTERS_AT 0x800
#define THREAD_DOMAIN_PAGES (MLX5_IB_MMAP_ALLOC_WC << 8)
/* An outcome beside success, which is 0, and the syndromes. */
#define LATER -1

/* A work request, taken apart. */
struct request {
  struct mlx5_wqe_ctrl_seg control;
  struct mlx5_wqe_av destination;
  struct mlx5_wqe_raddr_seg remote;
  struct mlx5_wqe_atomic_seg operands;
  struct mlx5_wqe_data_seg data;
  uint8_t opcode;
  bool is_inline;
  uint32_t length, blocks;
  char *payload;
  size_t meant; /* Its bytes, less the padding after an inline payload. */
  char bytes[MAX_REQUEST];
};

void nic_context(struct client *client, struct vendor vendor) {
  (void)client;
  *(struct mlx5_ib_alloc_ucontext_resp *)vendor.reply = (struct mlx5_ib_alloc_ucontext_resp){
      .qp_tab_size = 1 << 16, .bf_reg_size = REGISTER_SIZE, .tot_bfregs = 16,
      .cache_line_size = 64, .max_sq_desc_sz = MAX_REQUEST, .max_rq_desc_sz = 512,
      .max_send_wqebb = 32768, .max_recv_wr = 32768, .max_srq_recv_wr = 32768, .num_ports = 1,
      .response_length = sizeof(struct mlx5_ib_alloc_ucontext_resp), .cqe_version = 1,
      .log_uar_size = 12, .num_uars_per_page = 1, .num_dyn_bfregs = 64};
}

void nic_describe(struct ib_uverbs_query_device_resp *device, struct vendor vendor) {
  (void)vendor;
  device->vendor_part_id = 0x101b;
  device->max_srq_wr = options.lacks_srq ? 0 : 32767;
  device->max_qp_rd_atom = device->max_qp_init_rd_atom = 16;
  /* A real one says IBV_ATOMIC_HCA, and drivers then leave its atomics unused. The model's are a
   * read and a write, which is atomic enough while the target's processor keeps off the word. */
  device->atomic_cap = options.generation > 3 ? IBV_ATOMIC_GLOB : IBV_ATOMIC_HCA;
}

void nic_describe_port(struct ib_uverbs_query_port_resp *port) {
  port->lid = LID;
  port->pkey_tbl_len = 2;
  port->flags = options.traffic_class ? IBV_QPF_GRH_REQUIRED : 0;
  port->link_layer = IBV_LINK_LAYER_INFINIBAND;
  port->max_msg_sz = MAX_TRANSFER;
}

static uint32_t power_of_two(uint32_t least) { return least < 2 ? 1 : 1u << (32 - __builtin_clz(least - 1)); }

void nic_create(struct object *made, struct vendor vendor) {
  if (made->kind == COMPLETIONS) {
    const struct mlx5_ib_create_cq *in = vendor.command;
    made->cq.ring = (struct ring){in->buf_addr, in->db_addr, made->cq.ring.entries + 1, in->cqe_size, 0, 0};
    ((struct mlx5_ib_create_cq_resp *)vendor.reply)->cqn = NUMBER(made);
  } else if (made->kind == RECEIVES) {
    const struct mlx5_ib_create_srq *in = vendor.command;
    struct ring asked = made->srq.ring;
    made->srq.ring = (struct ring){in->buf_addr, in->db_addr, power_of_two(asked.entries + 1),
                                   power_of_two(UNIT * (asked.stride + 1)), 0, 0};
  } else if (made->kind == PAIR) {
    const struct mlx5_ib_create_qp *in = vendor.command;
    uint32_t stride = 1u << in->rq_wqe_shift;
    made->qp.rq = (struct ring){in->buf_addr, in->db_addr + 4 * MLX5_RCV_DBR, in->rq_wqe_count, stride, 0, 0};
    made->qp.sq = (struct ring){in->buf_addr + in->rq_wqe_count * stride, in->db_addr + 4 * MLX5_SND_DBR,
                                in->sq_wqe_count, MLX5_SEND_WQE_BB, 0, 0};
    made->qp.flags = in->flags;
    made->qp.user_index = in->uidx;
    /* Register 0 would have no BlueFlame. */
    bool is_own = in->flags & MLX5_QP_FLAG_BFREG_INDEX;
    uint32_t index = is_own ? in->bfreg_index : 1;
    made->qp.doorbell = (is_own * THREAD_DOMAIN_PAGES + index / 2) * PAGE + REGISTERS_AT + index % 2 * REGISTER_SIZE;
    ((struct mlx5_ib_create_qp_resp *)vendor.reply)->bfreg_index = index;
  }
}

static uint32_t read_record(struct client *client, uint64_t address) {
  __be32 record;
  dma_read(client, address, &record, sizeof record);
  return be32toh(record);
}

/* Reads how far the client has filled a ring, which it counts in 16 bits. */
static void refresh(struct client *client, struct ring *ring) {
  uint32_t ahead = (uint16_t)(read_record(client, ring->record) - ring->done);
  if (client->is_dead) return;
  REQUIRE(ahead <= ring->entries && ahead >= ring->announced - ring->done,
          "overrun: a record is %u entries ahead in a ring of %u", ahead, ring->entries);
  ring->announced = ring->done + ahead;
}

/* Writes a completion, its last byte last. A short payload goes into it if there is one. */
static void complete(struct object *qp, struct object *cq, uint8_t opcode, struct mlx5_cqe64 entry,
                     const void *payload) {
  struct ring *ring = &cq->cq.ring;
  if (ring->done - ring->announced >= ring->entries) {
    ring->announced = ring->done - ((ring->done - read_record(cq->client, ring->record)) & 0xffffff);
    REQUIRE(ring->done - ring->announced < ring->entries || cq->client->is_dead,
            "overrun of completion queue %u", NUMBER(cq));
  }
  char slot[128] = {0}, *place = slot + ring->stride - sizeof entry;
  uint32_t length = be32toh(entry.byte_cnt);
  entry.srqn_uidx = htobe32(qp->qp.user_index);
  entry.sop_drop_qpn |= htobe32(NUMBER(qp));
  entry.op_own = opcode << 4 | !!(ring->done & ring->entries);
  if (payload) entry.op_own |= length <= 32 ? MLX5_INLINE_SCATTER_32 : MLX5_INLINE_SCATTER_64;
  memcpy(place, &entry, sizeof entry);
  if (payload) memcpy(length <= 32 ? place : slot, payload, length);
  uint64_t at = ring->start + (uint64_t)(ring->done++ % ring->entries) * ring->stride;
  dma_write(cq->client, at, slot, ring->stride - 1);
  dma_write(cq->client, at + ring->stride - 1, slot + ring->stride - 1, 1);
  raise_event(cq);
}

static bool scatters(const struct object *qp, const struct object *cq, uint32_t length) {
  return qp->qp.flags & MLX5_QP_FLAG_SCATTER_CQE && length && length <= cq->cq.ring.stride / 2;
}

static struct mlx5_cqe64 error_entry(uint8_t syndrome, uint16_t counter) {
  union {
    struct mlx5_err_cqe error;
    struct mlx5_cqe64 entry;
  } both = {.error = {.syndrome = syndrome, .wqe_counter = htobe16(counter)}};
  return both.entry;
}

static void fetch(struct object *qp, uint32_t block, struct request *request) {
  const struct ring *ring = &qp->qp.sq;
  memset(request, 0, offsetof(struct request, bytes));
  request->blocks = 1;
  uint32_t units = 0;
  for (uint32_t index = 0; index < request->blocks; index++) {
    uint64_t at = ring->start + (block + index) % ring->entries * MLX5_SEND_WQE_BB;
    dma_read(qp->client, at, request->bytes + index * MLX5_SEND_WQE_BB, MLX5_SEND_WQE_BB);
    if (qp->client->is_dead) return;
    memcpy(&request->control, request->bytes, sizeof request->control);
    units = be32toh(request->control.qpn_ds) & 0x3f;
    request->blocks = (units * UNIT + MLX5_SEND_WQE_BB - 1) / MLX5_SEND_WQE_BB;
  }
  uint32_t first = be32toh(request->control.opmod_idx_opcode);
  request->opcode = first;
  REQUIRE(units && first >> 8 == (uint16_t)block && request->blocks <= ring->announced - block &&
              be32toh(request->control.qpn_ds) == (NUMBER(qp) << 8 | units),
          "queue pair %u has a bad control segment at block %u: %08x %08x", NUMBER(qp), block, first,
          be32toh(request->control.qpn_ds));

  char *next = request->bytes + UNIT, *end = request->bytes + units * UNIT;
#define TAKE(segment) memcpy(&request->segment, next, sizeof request->segment), next += sizeof request->segment
  bool is_atomic = request->opcode == MLX5_OPCODE_ATOMIC_CS || request->opcode == MLX5_OPCODE_ATOMIC_FA;
  bool is_send = request->opcode == MLX5_OPCODE_SEND || request->opcode == MLX5_OPCODE_SEND_IMM;
  bool is_write = request->opcode == MLX5_OPCODE_RDMA_WRITE;
  REQUIRE(is_send || (qp->qp.type == IBV_QPT_RC && (is_atomic || is_write || request->opcode == MLX5_OPCODE_RDMA_READ)),
          "unknown opcode %#x", request->opcode);
  if (qp->qp.type == IBV_QPT_UD) TAKE(destination);
  if (!is_send) TAKE(remote);
  if (is_atomic) TAKE(operands);
  if (next < end) {
    TAKE(data);
    request->is_inline = be32toh(request->data.byte_count) & MLX5_INLINE_SEG;
    request->length = be32toh(request->data.byte_count) & ~MLX5_INLINE_SEG;
    REQUIRE(request->length && (is_send || is_write || !request->is_inline), "bad data segment");
  }
  if (request->is_inline) {
    request->payload = next - UNIT + sizeof(struct mlx5_wqe_inl_data_seg);
    next = request->payload + request->length;
  }
  REQUIRE(next <= end && end - next < UNIT && (!is_atomic || request->length == 8),
          "a request's segments do not fill its %u units", units);
  request->meant = next - request->bytes;
}

static uint64_t local(struct object *qp, const struct mlx5_wqe_data_seg *data, uint32_t length, unsigned access) {
  return translate_local(qp->client, be32toh(data->lkey), be64toh(data->addr), length, access);
}

static void move_payload(struct object *qp, struct request *request, struct client *to, uint64_t target) {
  if (request->is_inline) dma_write(to, target, request->payload, request->length);
  else if (request->length)
    dma_copy(to, target, qp->client, local(qp, &request->data, request->length, 0), request->length);
}

/* Takes the next buffer of a queue pair, and returns its counter or LATER. */
static int take_buffer(struct object *qp, struct mlx5_wqe_data_seg *buffer) {
  struct object *srq = qp->qp.srq;
  struct ring *ring = srq ? &srq->srq.ring : &qp->qp.rq;
  if (ring->done == ring->announced) refresh(qp->client, ring);
  if (ring->done == ring->announced) return LATER;
  if (!srq) {
    dma_read(qp->client, ring->start + ring->done % ring->entries * ring->stride, buffer, sizeof *buffer);
    return (uint16_t)ring->done++;
  }
  struct {
    struct mlx5_wqe_srq_next_seg link;
    struct mlx5_wqe_data_seg data;
  } entry;
  uint32_t index = srq->srq.head;
  dma_read(qp->client, ring->start + index * ring->stride, &entry, sizeof entry);
  srq->srq.head = be16toh(entry.link.next_wqe_index);
  REQUIRE(qp->client->is_dead || (srq->srq.head < ring->entries && srq->srq.head != index),
          "the shared receive queue's list is broken at %u", index);
  *buffer = entry.data;
  ring->done++;
  return index;
}

static int deliver(struct object *qp, struct request *request, struct object *peer) {
  struct mlx5_wqe_data_seg buffer;
  int counter = take_buffer(peer, &buffer);
  if (counter == LATER || peer->client->is_dead) return LATER;
  struct object *cq = peer->qp.receive_cq;
  uint32_t skipped = peer->qp.type == IBV_QPT_UD ? GRH : 0, length = skipped + request->length;
  uint64_t target = local(peer, &buffer, be32toh(buffer.byte_count), IBV_ACCESS_LOCAL_WRITE);
  if (length > be32toh(buffer.byte_count)) {
    complete(peer, cq, MLX5_CQE_RESP_ERR, error_entry(MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR, counter), NULL);
    peer->qp.state = IBV_QPS_ERR;
    return MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR;
  }
  char small[64];
  bool is_scattered = !skipped && scatters(peer, cq, length);
  if (!is_scattered) move_payload(qp, request, peer->client, target + skipped);
  else if (request->is_inline) memcpy(small, request->payload, length);
  else dma_read(qp->client, local(qp, &request->data, length, 0), small, length);

  bool has_immediate = request->opcode == MLX5_OPCODE_SEND_IMM;
  struct mlx5_cqe64 entry = {.slid = htobe16(LID), .flags_rqpn = htobe32(NUMBER(qp)),
                             .imm_inval_pkey = has_immediate ? request->control.imm : 0,
                             .byte_cnt = htobe32(length), .wqe_counter = htobe16(counter)};
  /* A sender that dies in mid-message leaves a buffer that is flushed. */
  if (qp->client->is_dead)
    complete(peer, cq, MLX5_CQE_RESP_ERR, error_entry(MLX5_CQE_SYNDROME_WR_FLUSH_ERR, counter), NULL);
  else
    complete(peer, cq, has_immediate ? MLX5_CQE_RESP_SEND_IMM : MLX5_CQE_RESP_SEND, entry, is_scattered ? small : NULL);
  return 0;
}

static bool is_listening(const struct object *peer, uint8_t type) {
  return peer && !peer->client->is_dead && peer->qp.type == type &&
         (peer->qp.state == IBV_QPS_RTR || peer->qp.state == IBV_QPS_RTS);
}

/* Two limited members of a partition cannot talk. */
static bool is_cut_off(const struct object *qp) {
  static double outage_began;
  if (!outage_began && costs.requests >= 200) outage_began = now();
  return options.is_unplugged || (options.is_partitioned && qp->qp.set.pkey_index != 1) ||
         (outage_began && now() < outage_began + options.outage / 1e3);
}

static bool is_in_class(unsigned service_level, bool has_routing_header, unsigned traffic_class) {
  return service_level == options.service_level &&
         (has_routing_header ? traffic_class : 0) == options.traffic_class;
}

static void send_datagram(struct object *qp, struct request *request) {
  const struct mlx5_wqe_av *to = &request->destination;
  struct object *peer = find(PAIR, be32toh(to->dqp_dct) & 0xffffff);
  bool has_routing_header = be32toh(to->grh_gid_fl) >> 30 & 1;
  if (is_in_class(to->stat_rate_sl & 0xf, has_routing_header, to->tclass) &&
      be16toh(to->rlid) == LID && is_listening(peer, IBV_QPT_UD) && !is_cut_off(qp) &&
      be32toh(to->key.qkey.qkey) == peer->qp.set.qkey && !happens(options.faults))
    deliver(qp, request, peer);
}

/* The model cannot lock a cache line, so it holds the processor still instead. */
static void hold_still(const struct client *client) {
  char pattern[64];
  snprintf(pattern, sizeof pattern, "/proc/%d/task/*/stat", client->pid);
  kill(client->pid, SIGSTOP);
  for (bool is_running = true; is_running;) {
    glob_t threads = {0};
    glob(pattern, 0, NULL, &threads);
    is_running = false;
    for (size_t at = 0; at < threads.gl_pathc; at++) {
      FILE *file = fopen(threads.gl_pathv[at], "re");
      char state;
      if (file && fscanf(file, "%*d (%*[^)]) %c", &state) == 1) is_running |= state == 'R' || state == 'S';
      if (file) fclose(file);
    }
    globfree(&threads);
    if (is_running) usleep(20);
  }
}

/* Runs a read, a write or an atomic. What is fetched goes to `fetched` if that is not null. */
static int access_memory(struct object *qp, struct request *request, struct object *peer, char *fetched) {
  unsigned access = request->opcode == MLX5_OPCODE_RDMA_WRITE  ? IBV_ACCESS_REMOTE_WRITE
                    : request->opcode == MLX5_OPCODE_RDMA_READ ? IBV_ACCESS_REMOTE_READ
                                                               : IBV_ACCESS_REMOTE_ATOMIC;
  uint64_t address = be64toh(request->remote.raddr);
  uint64_t target = translate(peer->client, be32toh(request->remote.rkey), address, request->length, access);
  if ((request->length && !target) || !(peer->qp.set.qp_access_flags & access)) {
    peer->qp.state = IBV_QPS_ERR;
    return MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
  }
  bool is_global = access == IBV_ACCESS_REMOTE_ATOMIC && options.generation > 3;
  if (is_global) hold_still(peer->client);
  if (access == IBV_ACCESS_REMOTE_WRITE) {
    move_payload(qp, request, peer->client, target);
  } else if (request->length) {
    uint64_t into = local(qp, &request->data, request->length, IBV_ACCESS_LOCAL_WRITE);
    costs.readers += !qp->client->has_read;
    qp->client->has_read = true;
    if (fetched) dma_read(peer->client, target, fetched, request->length);
    else dma_copy(qp->client, into, peer->client, target, request->length);
  }
  if (access == IBV_ACCESS_REMOTE_ATOMIC) {
    REQUIRE(address % 8 == 0, "a misaligned atomic");
    uint64_t value, operand = be64toh(request->operands.swap_add);
    dma_read(peer->client, target, &value, 8);
    if (request->opcode == MLX5_OPCODE_ATOMIC_FA) value += operand;
    else if (value == be64toh(request->operands.compare)) value = operand;
    dma_write(peer->client, target, &value, 8);
  }
  if (is_global) kill(peer->client->pid, SIGCONT);
  return peer->client->is_dead ? LATER : 0;
}

static int run_connected(struct object *qp, struct request *request, char *fetched) {
  const struct ib_uverbs_modify_qp *set = &qp->qp.set;
  struct object *peer = find(PAIR, set->dest_qp_num);
  if (set->dest.dlid != LID || !is_listening(peer, IBV_QPT_RC) || is_cut_off(qp) ||
      !is_in_class(set->dest.sl, set->dest.is_global, set->dest.traffic_class) ||
      peer->qp.set.dest_qp_num != NUMBER(qp) || peer->qp.set.rq_psn != set->sq_psn) {
    if (!qp->qp.unanswered_since) qp->qp.unanswered_since = now();
    double patience = 4.096e-6 * (1ul << set->timeout) * (set->retry_cnt + 1);
    bool gives_up = options.is_stepped || now() > qp->qp.unanswered_since + patience;
    return gives_up ? MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR : LATER;
  }
  qp->qp.unanswered_since = 0;
  if (request->opcode != MLX5_OPCODE_SEND && request->opcode != MLX5_OPCODE_SEND_IMM)
    return access_memory(qp, request, peer, fetched);
  int outcome = deliver(qp, request, peer);
  return outcome == LATER && set->rnr_retry != 7 ? MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR : outcome;
}

/* Runs a queue pair's next request, and says whether it could. */
static bool run_next(struct object *qp) {
  struct ring *ring = &qp->qp.sq;
  if (ring->done == ring->announced || qp->qp.state == IBV_QPS_RESET || qp->client->is_dead) return false;
  REQUIRE(qp->qp.state >= IBV_QPS_RTS, "queue pair %u is not ready to send", NUMBER(qp));
  struct request request;
  fetch(qp, ring->done, &request);
  if (qp->client->is_dead) return false;

  char small[64];
  bool fetches = request.opcode == MLX5_OPCODE_RDMA_READ || request.opcode == MLX5_OPCODE_ATOMIC_CS ||
                 request.opcode == MLX5_OPCODE_ATOMIC_FA;
  bool is_signalled = request.control.fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE;
  /* libmlx5 looks for a result in the wrong half of a 128-byte completion. */
  fetches &= qp->qp.send_cq->cq.ring.stride == sizeof(struct mlx5_cqe64);
  char *fetched = fetches && is_signalled && scatters(qp, qp->qp.send_cq, request.length) ? small : NULL;
  int outcome = 0;
  if (qp->qp.state == IBV_QPS_ERR) outcome = MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
  else if (qp->qp.type == IBV_QPT_UD) send_datagram(qp, &request);
  else outcome = run_connected(qp, &request, fetched);
  if (outcome == LATER) return false;
  costs.requests++;
  costs.probes += request.opcode == MLX5_OPCODE_RDMA_WRITE && !request.length;

  /* An addition has nothing to compare, and libmlx5 leaves there what the ring held before. */
  if (request.opcode == MLX5_OPCODE_ATOMIC_FA)
    memset(request.bytes + 2 * UNIT + offsetof(struct mlx5_wqe_atomic_seg, compare), 0, 8);
  trace("request", request.bytes, request.meant);
  struct mlx5_cqe64 entry = {.byte_cnt = htobe32(request.length), .wqe_counter = htobe16(ring->done)};
  if (outcome) entry = error_entry(outcome, ring->done), qp->qp.state = IBV_QPS_ERR;
  entry.sop_drop_qpn = htobe32((uint32_t)request.opcode << 24);
  if (outcome || is_signalled)
    complete(qp, qp->qp.send_cq, outcome ? MLX5_CQE_REQ_ERR : MLX5_CQE_REQ, entry, outcome ? NULL : fetched);
  ring->done += request.blocks;
  return true;
}

static uint64_t take_word(struct client *client, uint64_t offset) {
  _Atomic uint64_t *word = (_Atomic uint64_t *)(client->memory + offset);
  return atomic_load(word) ? atomic_exchange(word, 0) : 0;
}

/* One doorbell must name the last request, and a BlueFlame write must be a copy of the only one. */
static void check_doorbell(struct object *qp, uint64_t doorbell, uint32_t block, char *half) {
  static char *last_half;
  REQUIRE(half != last_half, "two doorbells in a row went to one half of the register");
  last_half = half;
  struct request request;
  unsigned requests = 0;
  REQUIRE(block != qp->qp.sq.announced, "a doorbell came without its record");
  for (; block != qp->qp.sq.announced; block += request.blocks, requests++) fetch(qp, block, &request);
  REQUIRE(!memcmp(&doorbell, request.bytes, 8), "the doorbell is not the start of the last request");

  static const char nothing[REGISTER_SIZE / 2];
  bool is_blue_flame = memcmp(half, nothing, sizeof nothing);
  REQUIRE(!is_blue_flame || (requests == 1 && request.meant <= sizeof nothing &&
                             !memcmp(half + 8, request.bytes + 8, request.meant - 8)),
          "the BlueFlame write differs from the request");
  memset(half, 0, sizeof nothing);
  trace(is_blue_flame ? "blue flame" : "doorbell", &doorbell, 8);
}

/* Reading the records of all its queue pairs takes too long to do often. */
static bool is_vast(const struct client *client) { return client->queue_pairs > 256; }

/* A running client can overwrite a doorbell before the model sees it, so one then counts for every
 * queue pair on its register. A vast client's other connections wait for the next check. */
static void hear_doorbell(struct object *first, uint64_t half) {
  uint64_t doorbell = take_word(first->client, half);
  if (!doorbell) return;
  uint32_t named = be32toh(doorbell >> 32) >> 8;
  EACH(qp, PAIR) {
    if (qp->client != first->client || qp->qp.doorbell != first->qp.doorbell ||
        qp->qp.state == IBV_QPS_RESET || (options.is_stepped && NUMBER(qp) != named))
      continue;
    if (is_vast(qp->client) && NUMBER(qp) != named && qp->qp.type == IBV_QPT_RC) continue;
    uint32_t before = qp->qp.sq.announced;
    refresh(qp->client, &qp->qp.sq);
    if (options.is_stepped) check_doorbell(qp, doorbell, before, qp->client->memory + half);
  }
}

/* A request for an event counts if it knows how many there have been. */
static void hear_arming(struct client *client) {
  uint64_t doorbell = be64toh(take_word(client, MLX5_CQ_DOORBELL));
  if (!doorbell) return;
  trace("arm", &doorbell, 8);
  EACH(cq, COMPLETIONS) {
    if (cq->client != client || (options.is_stepped && NUMBER(cq) != (uint32_t)doorbell)) continue;
    uint32_t record = read_record(client, cq->cq.ring.record + 4);
    REQUIRE(!options.is_stepped || record == doorbell >> 32, "the arming doorbell differs from its record");
    if (record >> 28 != cq->cq.events % 4) continue;
    cq->cq.is_armed = true;
    if ((record ^ cq->cq.ring.done) & 0xffffff) raise_event(cq);
  }
}

bool nic_work(void) {
  static unsigned long round;
  bool moved = false;
  /* Among very many clients, most rounds leave out those that have been quiet. */
  bool is_brief = ++round % 64 && object_limit > 2048;
  EACH(qp, PAIR) {
    unsigned long since = qp->client->quiet_since;
    if (is_brief && since && round - since > 256) continue;
    hear_arming(qp->client);
    hear_doorbell(qp, qp->qp.doorbell);
    hear_doorbell(qp, qp->qp.doorbell + REGISTER_SIZE / 2);
    for (int turn = 0; turn < 64 && run_next(qp); turn++) moved = true, qp->client->quiet_since = round;
  }
  return moved;
}

void nic_check_doorbells(bool is_settled) {
  EACH(qp, PAIR) {
    if (qp->qp.state != IBV_QPS_RTS) continue;
    if (is_vast(qp->client)) refresh(qp->client, &qp->qp.sq);
    uint16_t record = read_record(qp->client, qp->qp.sq.record);
    check_rung(qp, record != (uint16_t)qp->qp.sq.announced, is_settled);
  }
}
