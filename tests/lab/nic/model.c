/* The model's main loop and its DMA.
 *
 * usage: model SOCKET [stepped] [reorder] [faults=PERCENT] [rdma_faults=PERCENT] [generation=N]
 *              [no_srq] [outage=MILLISECONDS] [partitioned] [same_keys] [sl=N] [class=N]
 *              [trace=FILE]
 */
#include "model.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "wire.h"

#define CLIENTS 2048
/* A client may be descheduled between writing a request and ringing, but hardly for this many
 * checks, which are a tenth of a second apart. */
#define UNRUNG_CHECKS 100

struct options options = {.generation = 3};
struct costs costs;
static struct client clients[CLIENTS];
static int poller;
static volatile sig_atomic_t is_stopping;
/* The longest time without a command, and the requests in it. */
static double longest_calm;
static unsigned long calm_requests;

void violation(const char *format, ...) {
  va_list rest;
  va_start(rest, format);
  fputs("VIOLATION: ", stderr);
  vfprintf(stderr, format, rest);
  fputc('\n', stderr);
  exit(3);
}

double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

bool happens(unsigned percent) { return percent && (unsigned)(random() % 100) < percent; }

void trace(const char *label, const void *bytes, size_t size) {
  if (!options.trace) return;
  fputs(label, options.trace);
  for (size_t at = 0; at < size; at++)
    fprintf(options.trace, at % 4 ? "%02x" : " %02x", ((const unsigned char *)bytes)[at]);
  fputc('\n', options.trace);
}

bool try_dma(struct client *client, bool is_write, uint64_t address, void *bytes, size_t size) {
  struct iovec here = {bytes, size}, there = {(void *)address, size};
  ssize_t done = (is_write ? process_vm_writev : process_vm_readv)(client->pid, &here, 1, &there, 1, 0);
  if (done < 0 && errno == ESRCH) client->is_dead = true;
  return done == (ssize_t)size;
}

void dma_read(struct client *client, uint64_t address, void *bytes, size_t size) {
  if (try_dma(client, false, address, bytes, size)) return;
  REQUIRE(client->is_dead, "reading %zu bytes at %#lx, which is no longer mapped", size, address);
  memset(bytes, 0, size);
}

void dma_write(struct client *client, uint64_t address, const void *bytes, size_t size) {
  REQUIRE(try_dma(client, true, address, (void *)bytes, size) || client->is_dead,
          "writing %zu bytes at %#lx, which is no longer mapped", size, address);
}

void dma_copy(struct client *to, uint64_t target, struct client *from, uint64_t source, size_t size) {
  static char piece[1 << 18];
  for (size_t at = 0; at < size; at += sizeof piece) {
    size_t length = size - at < sizeof piece ? size - at : sizeof piece;
    dma_read(from, source + at, piece, length);
    if (from->is_dead) return;
    dma_write(to, target + at, piece, length);
  }
}

void raise_event(struct object *cq) {
  if (!cq->cq.is_armed || cq->cq.channel < 0) return;
  cq->cq.is_armed = false;
  cq->cq.events++;
  struct ib_uverbs_comp_event_desc event = {cq->cq.user_handle};
  REQUIRE(write(cq->cq.channel, &event, sizeof event) == sizeof event, "events are never read");
}

void check_rung(struct object *qp, bool is_unrung, bool is_settled) {
  qp->qp.unrung_checks = is_unrung && !qp->client->is_dead ? qp->qp.unrung_checks + 1 : 0;
  REQUIRE(qp->qp.unrung_checks < (is_settled ? 1 : UNRUNG_CHECKS),
          "missing doorbell on queue pair %u", NUMBER(qp));
}

static void dismiss(struct client *client) {
  for (unsigned index = 0; index < object_limit; index++)
    if (objects[index].kind != FREE && objects[index].client == client) destroy(&objects[index]);
  if (client->memory) munmap(client->memory, DEVICE_MEMORY);
  close(client->socket);
  *client = (struct client){0};
}

static void listen_to(int socket, struct client *client) {
  struct epoll_event event = {EPOLLIN, {client}};
  REQUIRE(!epoll_ctl(poller, EPOLL_CTL_ADD, socket, &event), "watching a socket: %m");
}

static void admit(int listener) {
  struct client *client = clients;
  while (client->socket) REQUIRE(++client < clients + CLIENTS, "too many clients");
  struct ucred who;
  client->socket = accept(listener, NULL, NULL);
  getsockopt(client->socket, SOL_SOCKET, SO_PEERCRED, &who, &(socklen_t){sizeof who});
  client->pid = who.pid;
  listen_to(client->socket, client);
}

static int map_memory(struct client *client, int theirs) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", client->pid, theirs);
  int fd = open(path, O_RDWR);
  void *memory = mmap(NULL, DEVICE_MEMORY, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  close(fd);
  client->memory = memory == MAP_FAILED ? NULL : memory;
  return client->memory ? 0 : EIO;
}

static void end_calm(void) {
  static double began;
  static unsigned long requests;
  if (began && now() - began > longest_calm)
    longest_calm = now() - began, calm_requests = costs.requests - requests;
  began = now(), requests = costs.requests;
}

static void serve(struct client *client) {
  end_calm();
  uint64_t command[128] = {0};
  struct wire_message message;
  if (recv(client->socket, command, sizeof command, 0) <= 0) return dismiss(client);
  memcpy(&message, command, sizeof message);
  int32_t error = 0;
  switch (message.command) {
    case WIRE_OPEN:
      error = map_memory(client, message.argument);
      break;
    case WIRE_CLOSE:
      for (struct object *object = objects; object < objects + object_limit; object++)
        REQUIRE(object->kind == FREE || object->client != client,
                "the device was closed with an object of kind %d left", object->kind);
      break;
    case WIRE_STEP:
      while (nic_work()) continue;
      if (message.argument) nic_check_doorbells(true);
      break;
    default:
      error = run_command(client, command);
  }
  send(client->socket, &error, sizeof error, MSG_NOSIGNAL);
}

static void read_options(char **words) {
  for (; *words; words++) {
    if (!strcmp(*words, "stepped")) options.is_stepped = true;
    else if (!strcmp(*words, "reorder")) options.reorders = true;
    else if (!strcmp(*words, "no_srq")) options.lacks_srq = true;
    else if (!strcmp(*words, "partitioned")) options.is_partitioned = true;
    else if (!strcmp(*words, "same_keys")) options.reuses_keys = true;
    else if (!strncmp(*words, "trace=", 6)) options.trace = fopen(*words + 6, "w");
    else if (!sscanf(*words, "faults=%u", &options.faults) &&
             !sscanf(*words, "rdma_faults=%u", &options.rdma_faults) &&
             !sscanf(*words, "outage=%u", &options.outage) &&
             !sscanf(*words, "sl=%u", &options.service_level) &&
             !sscanf(*words, "class=%u", &options.traffic_class) &&
             !sscanf(*words, "generation=%u", &options.generation))
      violation("unknown option %s", *words);
  }
}

static void stop(int number) { is_stopping = number; }

static void replug(int number) { options.is_unplugged ^= number == SIGUSR1; }

int main(int count, char **words) {
  REQUIRE(count >= 2, "usage: model SOCKET [OPTION...]");
  read_options(words + 2);
  signal(SIGTERM, stop);
  signal(SIGUSR1, replug);
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  prctl(PR_SET_TIMERSLACK, 1000);
  poller = epoll_create1(0);

  /* The socket gets its name only once it listens, since its name is what others wait for. */
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  snprintf(address.sun_path, sizeof address.sun_path, "%s.new", words[1]);
  int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
  REQUIRE(!bind(listener, (struct sockaddr *)&address, sizeof address) &&
              !listen(listener, CLIENTS) && !rename(address.sun_path, words[1]),
          "listening at %s: %m", words[1]);

  listen_to(listener, NULL);

  /* Doorbells are plain stores, so the model polls, and naps longer the longer nothing happens. */
  long nap = 0;
  for (double next_check = 0, next_work = 0; !is_stopping;) {
    struct epoll_event events[64];
    struct timespec timeout = {.tv_nsec = options.is_stepped ? 100000000 : nap};
    bool moved = ppoll(&(struct pollfd){poller, POLLIN, 0}, 1, &timeout, NULL) > 0;
    for (int left = moved ? epoll_wait(poller, events, 64, 0) : 0; left-- > 0;)
      events[left].data.ptr ? serve(events[left].data.ptr) : admit(listener);
    /* Among thousands of queue pairs, a round after each command would take most of the time. */
    if (options.is_stepped || (moved && now() < next_work)) continue;
    next_work = now() + object_limit * 1e-7;

    moved |= nic_work();
    nap = moved ? 0 : nap < 20000 ? 20000 : nap < 500000 ? nap + nap / 32 : nap;
    if (now() > next_check) {
      nic_check_doorbells(false);
      next_check = now() + 0.1;
    }
  }
  printf("model: registrations %lu\nmodel: queue_pairs %lu\nmodel: probes %lu\n",
         costs.registrations, costs.queue_pairs, costs.probes);
  printf("model: most_queue_pairs %lu\nmodel: calm_milliseconds %.0f\nmodel: calm_requests %lu\n",
         costs.most_queue_pairs, longest_calm * 1e3, calm_requests);
  printf("model: readers %lu\n", costs.readers);
  return 0;
}
