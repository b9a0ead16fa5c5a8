/* A NIC in a process of its own. It reads and writes its clients' memory as DMA would, also while
 * they are stopped, and forgets a client that dies as the kernel would.
 *
 * Every layout comes from the vendor's headers, never from specs/. What a real device would answer
 * with corruption or a hang is a violation: the model says what happened and exits.
 */
#define _GNU_SOURCE
#include <infiniband/verbs.h>
#include <rdma/ib_user_verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/types.h>

#define OBJECTS 32768
#define MAX_TRANSFER (1u << 30)

struct client {
  int socket;
  pid_t pid;
  bool is_dead, has_read;
  char *memory;     /* What the client maps from the device. */
  size_t allocated; /* How much of that is given out. */
  unsigned queue_pairs;
  unsigned long quiet_since; /* The round of its last request, or 0 before that. */
};

enum kind { FREE, DOMAIN, REGION, HANDLE, COMPLETIONS, RECEIVES, PAIR };

/* A ring in the client's memory or the device's, and how far the device has come in it. */
struct ring {
  uint64_t start, record;
  uint32_t entries, stride;
  uint32_t announced, done;
};

/* Any verbs object. Its index in objects[] is its handle, and a queue pair's number. */
struct object {
  enum kind kind;
  struct client *client;
  union {
    struct {
      uint64_t start, length, known_as;
      uint32_t key, access;
    } region;
    struct {
      struct ring ring; /* `announced` is the client's count, and `done` the device's. */
      uint64_t user_handle;
      int channel;
      uint32_t events;
      bool is_armed;
    } cq;
    struct {
      struct ring ring;
      uint32_t user_index, head;
    } srq;
    struct {
      struct ring sq, rq;
      struct object *send_cq, *receive_cq, *srq;
      struct ib_uverbs_modify_qp set;
      enum ibv_qp_state state;
      uint8_t type;
      uint32_t flags, user_index;
      uint64_t doorbell;
      double unanswered_since;
      unsigned unrung_checks, in_flight;
      void *requests;
    } qp;
  };
};

/* A command's vendor part, and the vendor part of its reply. */
struct vendor {
  const void *command;
  void *reply;
};

extern struct object objects[OBJECTS];
extern unsigned object_limit;

extern struct options {
  bool is_stepped;      /* Works only in nic_step(), and can then check every doorbell exactly. */
  unsigned faults;      /* The percentage of datagrams lost (mlx5), or sends refused (EFA). */
  unsigned rdma_faults; /* The percentage of reads and writes failed (EFA). */
  bool reorders;        /* EFA runs and completes requests in random order. */
  unsigned generation;  /* EFA: 1 has no RDMA and no events, 2 reads, 3 also writes.
                         * mlx5: 4 claims atomics that are atomic with the processor's. */
  bool lacks_srq;       /* mlx5 says that it has no shared receive queue. */
  unsigned outage;      /* mlx5 loses all packets for this many milliseconds, after 200 requests. */
  bool is_partitioned;  /* mlx5 is a full member only of the partition with index 1. */
  bool reuses_keys;     /* A region gets the very key of the last that had its number. */
  unsigned service_level, traffic_class; /* mlx5 loses packets that have others. With a traffic
                                          * class, its port demands a routing header. */
  volatile bool is_unplugged; /* mlx5 loses all packets. SIGUSR1 pulls the cable, or puts it back. */
  FILE *trace;
} options;

/* What costs on a real device. The model prints each as `model: NAME TOTAL` at its end. */
extern struct costs {
  unsigned long registrations, queue_pairs, requests, probes;
  unsigned long most_queue_pairs; /* That one client had at once. */
  unsigned long readers; /* The open devices that have made an RDMA read. */
} costs;

#define EACH(object_, kind_)                                                          \
  for (struct object *object_ = objects; object_ < objects + object_limit; object_++) \
    if (object_->kind == (kind_))
#define NUMBER(object_) ((uint32_t)((object_)-objects))
#define REQUIRE(condition, ...) ((condition) ? (void)0 : violation(__VA_ARGS__))

/* model.c */
_Noreturn void violation(const char *format, ...) __attribute__((format(printf, 1, 2)));
double now(void);
bool happens(unsigned percent);
void trace(const char *label, const void *bytes, size_t size);
bool try_dma(struct client *client, bool is_write, uint64_t address, void *bytes, size_t size);
/* A dead client's memory reads as zeros. */
void dma_read(struct client *client, uint64_t address, void *bytes, size_t size);
void dma_write(struct client *client, uint64_t address, const void *bytes, size_t size);
void dma_copy(struct client *to, uint64_t target, struct client *from, uint64_t source, size_t size);
void raise_event(struct object *cq);
/* Judges a queue pair that has, or has not, a request without a doorbell. */
void check_rung(struct object *qp, bool is_unrung, bool is_settled);

/* uverbs.c */
int run_command(struct client *client, const void *command);
void destroy(struct object *object);
struct object *find(enum kind kind, uint32_t number);
/* The real address of a registered range, or 0 if the key does not allow the access. */
uint64_t translate(struct client *client, uint32_t key, uint64_t address, uint64_t size,
                   unsigned access);
/* As translate(), for a request's own memory, where a bad key is a violation. */
uint64_t translate_local(struct client *client, uint32_t key, uint64_t address, uint64_t size,
                         unsigned access);

/* mlx5.c or efa.c */
void nic_context(struct client *client, struct vendor vendor);
void nic_describe(struct ib_uverbs_query_device_resp *device, struct vendor vendor);
void nic_describe_port(struct ib_uverbs_query_port_resp *port);
/* Fills in a new object. A completion queue may get more `entries` than it asked for. */
void nic_create(struct object *object, struct vendor vendor);
/* Does what it can, and says whether that was anything. */
bool nic_work(void);
/* Looks for requests that were written and not rung for. */
void nic_check_doorbells(bool is_settled);
