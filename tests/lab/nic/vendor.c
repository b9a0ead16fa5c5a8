/* The vendor's side of the proofs: nothing here touches a ring except through libmlx5 or libefa.
 *
 *   vendor pair MESSAGES              two processes exchange checked messages, and read and write
 *   vendor count SENDS PERIOD wr|post 8-byte sends, one in PERIOD signalled, for callgrind
 *   vendor script                     runs EFA requests from standard input, a line each:
 *
 *     inline|send|read|write|receive|arm|poll LENGTH OFFSET REMOTE_OFFSET SPOILED_KEY
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/efadv.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s (%m)\n", __LINE__, #condition), exit(1)))
#define MEASURED __attribute__((noipa)) static

#define DEPTH 64
#define MAX_BATCH 16
#define QKEY 0x12345678
#define SIZE (1 << 16)
/* Where the first end's memory lies, so that requests are the same in every run. */
#define ARENA ((void *)0x112233440000)

struct name {
  uint32_t qpn, rkey;
};

struct end {
  bool is_efa;
  unsigned char *memory;
  struct ibv_comp_channel *channel;
  struct ibv_mr *mr;
  struct ibv_cq_ex *cq;
  struct ibv_qp *qp;
  struct ibv_qp_ex *wr;
  struct ibv_ah *ah;
  struct name own, peer;
};

static void step(bool is_settled) {
  ((void (*)(int))dlsym(RTLD_DEFAULT, "nic_step"))(is_settled);
}

static unsigned char pattern(size_t at) { return at * 7 + at / 251; }

/* The library is at its fastest: a thread domain spares it its locks. */
static struct end open_end(void) {
  struct ibv_device **devices = ibv_get_device_list(NULL);
  CHECK(devices && devices[0]);
  struct end end = {.is_efa = devices[0]->name[0] == 'e'};
  struct ibv_context *context = ibv_open_device(devices[0]);
  CHECK(context);
  struct ibv_pd *pd = ibv_alloc_pd(context);
  struct ibv_td *td = ibv_alloc_td(context, &(struct ibv_td_init_attr){0});
  CHECK(pd && td);
  struct ibv_pd *parent = ibv_alloc_parent_domain(context, &(struct ibv_parent_domain_init_attr){.pd = pd, .td = td});
  CHECK(parent && (end.channel = ibv_create_comp_channel(context)));

  end.memory = mmap(ARENA, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  for (size_t at = 0; at < SIZE; at++) end.memory[at] = pattern(at);
  end.mr = ibv_reg_mr(pd, end.memory, SIZE,
                      IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
  end.cq = ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){
      .cqe = 2 * DEPTH, .channel = end.channel, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN,
      .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD,
      .flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED, .parent_domain = parent});
  CHECK(end.mr && end.cq);
  struct ibv_qp_init_attr_ex wanted = {
      .send_cq = ibv_cq_ex_to_cq(end.cq), .recv_cq = ibv_cq_ex_to_cq(end.cq),
      .cap = {DEPTH, DEPTH, 1, 1, 32}, .qp_type = end.is_efa ? IBV_QPT_DRIVER : IBV_QPT_RC,
      .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .pd = parent,
      .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_RDMA_WRITE};
  struct efadv_qp_init_attr srd = {.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};
  end.qp = end.is_efa ? efadv_create_qp_ex(context, &wanted, &srd, sizeof srd) : ibv_create_qp_ex(context, &wanted);
  CHECK(end.qp && (end.wr = ibv_qp_to_qp_ex(end.qp)));
  end.own = (struct name){end.qp->qp_num, end.mr->rkey};
  return end;
}

static void join(struct end *end, struct name peer) {
  struct ibv_port_attr port;
  CHECK(!ibv_query_port(end->qp->context, 1, &port));
  struct ibv_qp_attr set = {
      .port_num = 1, .qkey = QKEY, .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
      .ah_attr = {.dlid = port.lid, .is_global = end->is_efa, .port_num = 1}, .path_mtu = IBV_MTU_4096,
      .dest_qp_num = peer.qpn, .timeout = 20, .retry_cnt = 7, .rnr_retry = end->is_efa ? 3 : 7};
  const int connected[] = {
      IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
      IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
      IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC};
  const int srd[] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY};
  for (set.qp_state = IBV_QPS_INIT; set.qp_state <= IBV_QPS_RTS; set.qp_state++)
    CHECK(!ibv_modify_qp(end->qp, &set, IBV_QP_STATE | (end->is_efa ? srd : connected)[set.qp_state - IBV_QPS_INIT]));
  CHECK(!end->is_efa || (end->ah = ibv_create_ah(end->mr->pd, &set.ah_attr)));
  end->peer = peer;
}

static void receive(struct end *end, uint64_t id, size_t offset, uint32_t length) {
  struct ibv_sge buffer = {(uintptr_t)end->memory + offset, length, end->mr->lkey};
  struct ibv_recv_wr request = {.wr_id = id, .sg_list = &buffer, .num_sge = 1}, *refused;
  CHECK(!ibv_post_recv(end->qp, &request, &refused));
}

/* Adds a request between ibv_wr_start() and ibv_wr_complete(). `verb` is its name's first letter. */
static void add(struct end *end, char verb, uint64_t id, uint32_t length, size_t offset, size_t remote, uint32_t spoiled) {
  bool is_send = verb == 'i' || verb == 's';
  end->wr->wr_id = id;
  end->wr->wr_flags = IBV_SEND_SIGNALED;
  if (is_send) ibv_wr_send(end->wr);
  else (verb == 'r' ? ibv_wr_rdma_read : ibv_wr_rdma_write)(end->wr, end->peer.rkey ^ spoiled, (uintptr_t)ARENA + remote);
  if (verb == 'i') ibv_wr_set_inline_data(end->wr, end->memory + offset, length);
  else ibv_wr_set_sge(end->wr, end->mr->lkey, (uintptr_t)end->memory + offset, length);
  if (end->is_efa) ibv_wr_set_ud_addr(end->wr, end->ah, end->peer.qpn, QKEY ^ (is_send * spoiled));
}

static struct ibv_wc next_completion(struct end *end) {
  struct ibv_wc done;
  while (!ibv_poll_cq(ibv_cq_ex_to_cq(end->cq), 1, &done)) step(false);
  CHECK(done.status == IBV_WC_SUCCESS);
  return done;
}

/* One process sends, writes or reads into the second half of memory, and its owner checks it. */
static void pair(unsigned messages) {
  int sockets[2], status;
  CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
  pid_t child = fork();
  int line = sockets[!child];
  close(sockets[!!child]);
  struct end end = open_end();
  struct name peer;
  CHECK(write(line, &end.own, sizeof peer) > 0 && read(line, &peer, sizeof peer) > 0);
  join(&end, peer);
  for (unsigned index = 0; index < messages; index++) {
    char verb = "isrw"[index % 4], turn;
    bool is_send = index % 4 < 2, is_active = (index / 4 % 2) == !child;
    uint32_t length = 1 + random() % (verb == 'i' ? 32 : 8000), from = random() % (SIZE / 4), to = SIZE / 2;
    if (is_send && !is_active) receive(&end, index, to, length);
    CHECK(write(line, "", 1) > 0 && read(line, &turn, 1) > 0);
    if (is_active) {
      ibv_wr_start(end.wr);
      add(&end, verb, index, length, verb == 'r' ? to : from, verb == 'r' ? from : to, 0);
      CHECK(!ibv_wr_complete(end.wr));
    }
    if (is_active || is_send) {
      struct ibv_wc done = next_completion(&end);
      CHECK(done.wr_id == index && (is_active || done.byte_len == length));
    }
    CHECK(write(line, "", 1) > 0 && read(line, &turn, 1) > 0);
    if (is_active == (verb == 'r'))
      for (size_t at = 0; at < length; at++) CHECK(end.memory[to + at] == pattern(from + at));
  }
  CHECK(!child || (waitpid(child, &status, 0) == child && status == 0));
}

MEASURED int measured_wr(struct end *end, unsigned flags) {
  ibv_wr_start(end->wr);
  end->wr->wr_flags = flags;
  ibv_wr_send(end->wr);
  ibv_wr_set_inline_data(end->wr, end->memory, 8);
  if (end->is_efa) ibv_wr_set_ud_addr(end->wr, end->ah, end->peer.qpn, QKEY);
  return ibv_wr_complete(end->wr);
}

MEASURED int measured_start_poll(struct end *end) {
  if (ibv_start_poll(end->cq, &(struct ibv_poll_cq_attr){0})) return 0;
  int is_done = end->cq->status == IBV_WC_SUCCESS;
  ibv_end_poll(end->cq);
  return is_done;
}

/* The request is built once, which is the cheapest that an application can do. */
MEASURED int measured_post(struct end *end, struct ibv_send_wr *request) {
  struct ibv_send_wr *refused;
  return ibv_post_send(end->qp, request, &refused);
}

MEASURED int measured_poll_cq(struct end *end) {
  struct ibv_wc done;
  return ibv_poll_cq(ibv_cq_ex_to_cq(end->cq), 1, &done) == 1 && done.status == IBV_WC_SUCCESS;
}

static void count(unsigned sends, unsigned period, bool uses_wr) {
  struct end sender = open_end(), receiver = open_end();
  join(&sender, receiver.own);
  join(&receiver, sender.own);
  struct ibv_sge bytes = {(uintptr_t)sender.memory, 8, 0};
  struct ibv_send_wr request = {.sg_list = &bytes, .num_sge = 1, .opcode = IBV_WR_SEND,
                                .wr.ud = {sender.ah, sender.peer.qpn, QKEY}};
  for (unsigned index = 0; index < sends; index++) {
    unsigned flags = index % period ? 0 : IBV_SEND_SIGNALED;
    request.send_flags = flags | IBV_SEND_INLINE;
    receive(&receiver, index, 0, 8);
    CHECK(!(uses_wr ? measured_wr(&sender, flags) : measured_post(&sender, &request)));
    step(true);
    CHECK((uses_wr ? measured_start_poll : measured_poll_cq)(&sender) == !!flags);
    CHECK(next_completion(&receiver).byte_len == 8);
  }
}

static void script(void) {
  struct end end = open_end();
  struct ibv_cq *cq = ibv_cq_ex_to_cq(end.cq), *woken;
  join(&end, end.own);
  char verb[16];
  unsigned length, offset, remote, spoiled, batch = 0;
  for (uint16_t line = 0; scanf("%15s %u %u %u %u", verb, &length, &offset, &remote, &spoiled) == 5; line++) {
    bool polls = !strcmp(verb, "poll");
    if (!strcmp(verb, "receive")) {
      receive(&end, line, offset, length);
    } else if (!strcmp(verb, "arm")) {
      for (void *context; poll(&(struct pollfd){end.channel->fd, POLLIN, 0}, 1, 0); puts("event"))
        CHECK(!ibv_get_cq_event(end.channel, &woken, &context));
      CHECK(!ibv_req_notify_cq(cq, 0));
    } else if (!polls) {
      if (!batch++) ibv_wr_start(end.wr);
      add(&end, verb[0], line, length, offset, remote, spoiled);
    }
    /* For a longer batch the library rings twice in one call, and the model would see only one. */
    if (batch == MAX_BATCH || (batch && polls)) {
      CHECK(!ibv_wr_complete(end.wr));
      batch = 0;
    }
    step(polls);
    for (struct ibv_wc done; polls && ibv_poll_cq(cq, 1, &done) == 1;)
      printf("line %lu status %u length %u\n", done.wr_id, done.vendor_err,
             done.status == IBV_WC_SUCCESS && done.opcode == IBV_WC_RECV ? done.byte_len : 0);
  }
  uint32_t digest = 0x811c9dc5;
  for (size_t at = 0; at < SIZE; at++) digest = (digest ^ end.memory[at]) * 0x01000193;
  printf("memory %08x\n", digest);
}

int main(int words, char **word) {
  if (words == 3 && !strcmp(word[1], "pair")) pair(atoi(word[2]));
  else if (words == 5 && !strcmp(word[1], "count")) count(atoi(word[2]), atoi(word[3]), !strcmp(word[4], "wr"));
  else if (words == 2 && !strcmp(word[1], "script")) script();
  else CHECK(!"known arguments");
  return 0;
}
