/* The kernel's part: uverbs commands, and the objects that they make. */
#include "model.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The first numbers of real queue pairs are special. */
#define FIRST_OBJECT 2

struct object objects[OBJECTS];
unsigned object_limit;

/* Numbers are used again at once, to catch a driver that mistakes old completions for new. */
static struct object *create(struct client *client, enum kind kind) {
  struct object *object = objects + FIRST_OBJECT;
  while (object->kind != FREE) REQUIRE(++object < objects + OBJECTS, "objects are leaking");
  if (NUMBER(object) >= object_limit) object_limit = NUMBER(object) + 1;
  memset(object, 0, sizeof *object);
  object->kind = kind;
  object->client = client;
  return object;
}

struct object *find(enum kind kind, uint32_t number) {
  return number < object_limit && objects[number].kind == kind ? &objects[number] : NULL;
}

static struct object *own(struct client *client, enum kind kind, uint32_t number) {
  struct object *object = find(kind, number);
  REQUIRE(object && object->client == client, "no object %u of kind %d", number, kind);
  return object;
}

void destroy(struct object *object) {
  if (object->kind == COMPLETIONS && object->cq.channel >= 0) close(object->cq.channel);
  if (object->kind == PAIR) free(object->qp.requests), object->client->queue_pairs--;
  object->kind = FREE;
}

static void destroy_unused(struct object *object) {
  EACH(qp, PAIR)
  REQUIRE(qp->qp.send_cq != object && qp->qp.receive_cq != object && qp->qp.srq != object,
          "a queue was destroyed before its queue pair %u", NUMBER(qp));
  destroy(object);
}

uint64_t translate(struct client *client, uint32_t key, uint64_t address, uint64_t size,
                   unsigned access) {
  struct object *found = find(REGION, key >> 8);
  if (!found || found->client != client || found->region.key != key) return 0;
  uint64_t offset = address - found->region.known_as, length = found->region.length;
  bool fits = offset <= length && size <= length - offset;
  return fits && (found->region.access & access) == access ? found->region.start + offset : 0;
}

uint64_t translate_local(struct client *client, uint32_t key, uint64_t address, uint64_t size,
                         unsigned access) {
  uint64_t real = translate(client, key, address, size, access);
  REQUIRE(real || client->is_dead, "bad local key %#x for %lu bytes at %#lx", key, size, address);
  return real;
}

static int register_memory(struct client *client, const struct ib_uverbs_reg_mr *in,
                           struct ib_uverbs_reg_mr_resp *out) {
  static uint8_t variant;
  const unsigned writes = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
  char byte;
  if (!in->length || (in->start ^ in->hca_va) % 4096 ||
      (in->access_flags & writes && !(in->access_flags & IBV_ACCESS_LOCAL_WRITE)))
    return EINVAL;
  if (!try_dma(client, false, in->start, &byte, 1) ||
      !try_dma(client, false, in->start + in->length - 1, &byte, 1))
    return EFAULT;
  costs.registrations++;
  struct object *made = create(client, REGION);
  made->region = (typeof(made->region)){in->start, in->length, in->hca_va,
                                        NUMBER(made) << 8 | (options.reuses_keys ? 0 : variant++), in->access_flags};
  out->mr_handle = NUMBER(made);
  out->lkey = out->rkey = made->region.key;
  return 0;
}

static void create_cq(struct client *client, const struct ib_uverbs_create_cq *in,
                      struct ib_uverbs_create_cq_resp *out, struct vendor vendor) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", client->pid, in->comp_channel);
  struct object *cq = create(client, COMPLETIONS);
  cq->cq.user_handle = in->user_handle;
  cq->cq.channel = open(path, O_RDWR | O_NONBLOCK);
  cq->cq.ring.entries = out->cqe = in->cqe;
  nic_create(cq, vendor);
  out->cq_handle = NUMBER(cq);
}

/* Takes a queue's unread events out of its channel, and returns how many were read. */
static uint32_t purge_events(struct object *cq) {
  uint64_t events[256];
  uint32_t unread = 0;
  ssize_t size = read(cq->cq.channel, events, sizeof events);
  for (ssize_t index = 0; index < size / 8; index++)
    if (events[index] == cq->cq.user_handle) unread++;
    else REQUIRE(write(cq->cq.channel, &events[index], 8) == 8, "returning an event: %m");
  return cq->cq.events - unread;
}

static void create_qp(struct client *client, const struct ib_uverbs_create_qp *in,
                      struct ib_uverbs_create_qp_resp *out, struct vendor vendor) {
  struct object *qp = create(client, PAIR);
  costs.queue_pairs++;
  if (++client->queue_pairs > costs.most_queue_pairs) costs.most_queue_pairs = client->queue_pairs;
  qp->qp.type = in->qp_type;
  qp->qp.send_cq = own(client, COMPLETIONS, in->send_cq_handle);
  qp->qp.receive_cq = own(client, COMPLETIONS, in->recv_cq_handle);
  qp->qp.srq = in->is_srq ? own(client, RECEIVES, in->srq_handle) : NULL;
  nic_create(qp, vendor);
  *out = (struct ib_uverbs_create_qp_resp){
      .qp_handle = NUMBER(qp), .qpn = NUMBER(qp),
      .max_send_wr = in->max_send_wr, .max_recv_wr = in->max_recv_wr,
      .max_send_sge = in->max_send_sge, .max_recv_sge = in->max_recv_sge,
      .max_inline_data = in->max_inline_data};
}

/* The attributes that the InfiniBand specification requires for each step. */
static unsigned required(const struct object *qp, enum ibv_qp_state state) {
  bool is_connected = qp->qp.type == IBV_QPT_RC;
  switch (state) {
    case IBV_QPS_INIT:
      return IBV_QP_PKEY_INDEX | IBV_QP_PORT | (is_connected ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY);
    case IBV_QPS_RTR:
      return is_connected * (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    case IBV_QPS_RTS:
      return IBV_QP_SQ_PSN | is_connected * (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                             IBV_QP_MAX_QP_RD_ATOMIC);
    default:
      return 0;
  }
}

static int modify_qp(struct client *client, const struct ib_uverbs_modify_qp *in) {
  struct object *qp = own(client, PAIR, in->qp_handle);
  bool is_next = in->qp_state == qp->qp.state + 1 && in->qp_state <= IBV_QPS_RTS;
  if ((!is_next && in->qp_state != IBV_QPS_RESET && in->qp_state != IBV_QPS_ERR) ||
      required(qp, in->qp_state) & ~in->attr_mask)
    return EINVAL;
#define TAKE(mask, member) \
  if (in->attr_mask & (mask)) qp->qp.set.member = in->member
  TAKE(IBV_QP_QKEY, qkey);
  TAKE(IBV_QP_PKEY_INDEX, pkey_index);
  TAKE(IBV_QP_ACCESS_FLAGS, qp_access_flags);
  TAKE(IBV_QP_AV, dest);
  TAKE(IBV_QP_DEST_QPN, dest_qp_num);
  TAKE(IBV_QP_RQ_PSN, rq_psn);
  TAKE(IBV_QP_SQ_PSN, sq_psn);
  TAKE(IBV_QP_TIMEOUT, timeout);
  TAKE(IBV_QP_RETRY_CNT, retry_cnt);
  TAKE(IBV_QP_RNR_RETRY, rnr_retry);
  qp->qp.state = in->qp_state;
  return 0;
}

int run_command(struct client *client, const void *command) {
  const struct ib_uverbs_cmd_hdr *header = command;
  const struct ib_uverbs_ex_cmd_hdr *extension = (const void *)(header + 1);
  const bool is_extended = header->command & IB_USER_VERBS_CMD_FLAG_EXTENDED;
  /* An extended command starts as the plain one does, less the reply's address. */
  const void *in = is_extended ? (const char *)(extension + 1) - 8 : (const void *)(header + 1);
  const size_t core = header->out_words * (is_extended ? 8 : 4);
  const size_t reply_size = core + (is_extended ? extension->provider_out_words * 8 : 0);
  uint64_t reply[512] = {0};
  void *out = reply;
#define IN(name) ((const struct ib_uverbs_##name *)in)
#define OUT(name) ((struct ib_uverbs_##name##_resp *)out)
#define VENDOR(name)                                                                        \
  (is_extended ? (struct vendor){(const char *)(extension + 1) + header->in_words * 8, \
                                 (char *)out + core}                                        \
               : (struct vendor){IN(name) + 1, OUT(name) + 1})

  int error = 0;
  struct object *made;
  switch (header->command & IB_USER_VERBS_CMD_COMMAND_MASK) {
    case IB_USER_VERBS_CMD_GET_CONTEXT:
      OUT(get_context)->num_comp_vectors = 1;
      nic_context(client, VENDOR(get_context));
      break;
    case IB_USER_VERBS_CMD_QUERY_DEVICE:
      *OUT(query_device) = (struct ib_uverbs_query_device_resp){
          .max_qp = OBJECTS, .max_qp_wr = 4096, .max_sge = 2, .max_sge_rd = 1, .max_cqe = 65536,
          .phys_port_cnt = 1};
      if (is_extended) OUT(ex_query_device)->response_length = core;
      nic_describe(out, VENDOR(query_device));
      break;
    case IB_USER_VERBS_CMD_QUERY_PORT:
      *OUT(query_port) = (struct ib_uverbs_query_port_resp){
          .state = IBV_PORT_ACTIVE, .max_mtu = IBV_MTU_4096, .active_mtu = IBV_MTU_4096,
          .gid_tbl_len = 1, .pkey_tbl_len = 1};
      nic_describe_port(out);
      break;
    case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
      break;
    case IB_USER_VERBS_CMD_ALLOC_PD:
      OUT(alloc_pd)->pd_handle = NUMBER(create(client, DOMAIN));
      break;
    case IB_USER_VERBS_CMD_REG_MR:
      error = register_memory(client, in, out);
      break;
    case IB_USER_VERBS_CMD_CREATE_AH:
      nic_create(made = create(client, HANDLE), VENDOR(create_ah));
      OUT(create_ah)->ah_handle = NUMBER(made);
      break;
    case IB_USER_VERBS_CMD_CREATE_CQ:
      create_cq(client, in, out, VENDOR(create_cq));
      break;
    case IB_USER_VERBS_CMD_CREATE_SRQ:
      made = create(client, RECEIVES);
      made->srq.ring.entries = OUT(create_srq)->max_wr = IN(create_srq)->max_wr;
      made->srq.ring.stride = OUT(create_srq)->max_sge = IN(create_srq)->max_sge;
      nic_create(made, VENDOR(create_srq));
      OUT(create_srq)->srq_handle = NUMBER(made);
      break;
    case IB_USER_VERBS_CMD_CREATE_QP:
      create_qp(client, in, out, VENDOR(create_qp));
      break;
    case IB_USER_VERBS_CMD_MODIFY_QP:
      error = modify_qp(client, is_extended ? (const void *)(extension + 1) : in);
      break;
    case IB_USER_VERBS_CMD_DESTROY_QP:
      destroy(own(client, PAIR, IN(destroy_qp)->qp_handle));
      break;
    case IB_USER_VERBS_CMD_DESTROY_SRQ:
      destroy_unused(own(client, RECEIVES, IN(destroy_srq)->srq_handle));
      break;
    case IB_USER_VERBS_CMD_DESTROY_CQ:
      made = own(client, COMPLETIONS, IN(destroy_cq)->cq_handle);
      OUT(destroy_cq)->comp_events_reported = purge_events(made);
      destroy_unused(made);
      break;
    case IB_USER_VERBS_CMD_DESTROY_AH:
      destroy(own(client, HANDLE, IN(destroy_ah)->ah_handle));
      break;
    case IB_USER_VERBS_CMD_DEREG_MR:
      destroy(own(client, REGION, IN(dereg_mr)->mr_handle));
      break;
    case IB_USER_VERBS_CMD_DEALLOC_PD:
      destroy(own(client, DOMAIN, IN(dealloc_pd)->pd_handle));
      break;
    default:
      error = EOPNOTSUPP;
  }
  /* Both forms of command start with the reply's address. */
  if (!error && reply_size) dma_write(client, extension->response, reply, reply_size);
  return error;
}
