/* Preloaded in place of the kernel's uverbs driver: hands rdma-core's commands to the device model
 * that listens at $NIC_MODEL. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <pthread.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "wire.h"

#define ALIAS(name) __attribute__((alias(#name)))
#define DESCRIPTORS 4096

/* By the descriptor that rdma-core holds, which is the null device. */
static struct device {
  int socket, memory;
} devices[DESCRIPTORS];

static struct device *device_of(int fd) {
  return fd >= 0 && fd < DESCRIPTORS && devices[fd].socket ? &devices[fd] : NULL;
}

static int is_node(const char *path) { return strncmp(path, "/dev/infiniband/", 16) == 0; }

static int refuse(int error) {
  errno = error;
  return -1;
}

static int ask(const struct device *device, const void *message, size_t size) {
  /* libfabric's endpoints share one descriptor, and must not take each other's replies. */
  static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
  int32_t error = EIO;
  pthread_mutex_lock(&turn);
  if (TEMP_FAILURE_RETRY(send(device->socket, message, size, MSG_NOSIGNAL)) >= 0)
    TEMP_FAILURE_RETRY(recv(device->socket, &error, sizeof error, 0));
  pthread_mutex_unlock(&turn);
  return error ? refuse(error) : 0;
}

static int tell(const struct device *device, uint32_t command, int argument) {
  return ask(device, &(struct wire_message){command, argument}, sizeof(struct wire_message));
}

/* Lets a model in stepped mode do all that it can. */
void nic_step(int is_settled) {
  for (int fd = 0; fd < DESCRIPTORS; fd++)
    if (device_of(fd)) {
      if (tell(&devices[fd], WIRE_STEP, is_settled)) exit(3);
      return;
    }
}

/* Where the host has RDMA modules, netlink would list its real devices. */
int socket(int domain, int type, int protocol) {
  if (domain == AF_NETLINK && protocol == NETLINK_RDMA) return refuse(EPROTONOSUPPORT);
  return syscall(SYS_socket, domain, type, protocol);
}

int stat(const char *path, struct stat *status) {
  return syscall(SYS_newfstatat, AT_FDCWD, is_node(path) ? "/dev/null" : path, status, 0);
}

/* conda-forge builds against a C library from before stat() was a symbol. */
int __xstat(int version, const char *path, struct stat *status) {
  (void)version;
  return stat(path, status);
}

int open(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  int mode = va_arg(rest, int);
  va_end(rest);
  int fd = syscall(SYS_openat, AT_FDCWD, is_node(path) ? "/dev/null" : path, flags, mode);
  if (fd < 0 || !is_node(path)) return fd;

  struct sockaddr_un model = {.sun_family = AF_UNIX};
  snprintf(model.sun_path, sizeof model.sun_path, "%s", getenv("NIC_MODEL"));
  struct device device = {socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0),
                          memfd_create("nic", MFD_CLOEXEC)};
  /* The model's DMA is process_vm_writev(), which Yama restricts. */
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
  if (fd >= DESCRIPTORS || ftruncate(device.memory, DEVICE_MEMORY) ||
      connect(device.socket, (struct sockaddr *)&model, sizeof model) ||
      tell(&device, WIRE_OPEN, device.memory)) {
    int error = errno;
    close(device.socket), close(device.memory), close(fd);
    return refuse(error);
  }
  devices[fd] = device;
  return fd;
}
int open64(const char *path, int flags, ...) ALIAS(open);

int close(int fd) {
  struct device *device = device_of(fd);
  if (device) {
    tell(device, WIRE_CLOSE, 0);
    syscall(SYS_close, device->socket);
    syscall(SYS_close, device->memory);
    device->socket = 0;
  }
  return syscall(SYS_close, fd);
}

static struct ib_uverbs_attr *attribute(struct ib_uverbs_ioctl_hdr *request, int id) {
  struct ib_uverbs_attr *it = request->attrs;
  while (it->attr_id != id) it++;
  return it;
}

/* A dma-buf of the CUDA model's is a file whose position is its start. The model of the NIC is given
 * a mapping of that, which is never removed. */
static int register_dma_buf(const struct device *device, struct ib_uverbs_ioctl_hdr *request) {
#define GIVEN(name) attribute(request, UVERBS_ATTR_REG_DMABUF_MR_##name)->data
  if (getenv("NIC_REFUSE_DMA_BUFS")) return errno = EOPNOTSUPP, -1;
  int file = GIVEN(FD);
  off_t start = lseek(file, 0, SEEK_CUR) + GIVEN(OFFSET);
  char *bytes = mmap(NULL, start + GIVEN(LENGTH), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  struct ib_uverbs_reg_mr_resp reply;
  struct {
    struct ib_uverbs_cmd_hdr header;
    uint64_t response, start, length, address;
    uint32_t domain, access;
  } command = {{IB_USER_VERBS_CMD_REG_MR, sizeof command / 4, sizeof reply / 4},
               (uintptr_t)&reply, (uintptr_t)bytes + start, GIVEN(LENGTH), GIVEN(IOVA),
               GIVEN(PD_HANDLE), GIVEN(ACCESS_FLAGS)};
  if (bytes == MAP_FAILED || ask(device, &command, sizeof command)) return -1;
  GIVEN(HANDLE) = reply.mr_handle;
  *(uint32_t *)GIVEN(RESP_LKEY) = reply.lkey;
  *(uint32_t *)GIVEN(RESP_RKEY) = reply.rkey;
  return 0;
}

/* The null device answers the rest with ENOTTY, which makes rdma-core use write(). */
int ioctl(int fd, unsigned long number, ...) {
  va_list rest;
  va_start(rest, number);
  struct ib_uverbs_ioctl_hdr *request = va_arg(rest, void *);
  va_end(rest);
  if (device_of(fd) && number == RDMA_VERBS_IOCTL && request->object_id == UVERBS_OBJECT_MR &&
      request->method_id == UVERBS_METHOD_REG_DMABUF_MR)
    return register_dma_buf(device_of(fd), request);
  return syscall(SYS_ioctl, fd, number, request);
}

ssize_t write(int fd, const void *bytes, size_t size) {
  struct device *device = device_of(fd);
  if (!device) return syscall(SYS_write, fd, bytes, size);
  if (ask(device, bytes, size)) return -1;

  /* Both replies start with a new descriptor. The model finds a channel's pipe through /proc. */
  const struct ib_uverbs_cmd_hdr *header = bytes;
  if (header->command == IB_USER_VERBS_CMD_GET_CONTEXT ||
      header->command == IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL) {
    int ends[2], *reply;
    char path[32];
    if (pipe2(ends, O_CLOEXEC)) return -1;
    memcpy(&reply, header + 1, sizeof reply);
    snprintf(path, sizeof path, "/proc/self/fd/%d", ends[0]);
    *reply = open(path, O_RDWR | O_CLOEXEC);
    close(ends[0]), close(ends[1]);
    if (*reply < 0) return -1;
  }
  return size;
}

void *mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset) {
  struct device *device = device_of(fd);
  /* For seeing that the model misses a doorbell: stores to a private page never reach it. */
  if (device && getenv("NIC_LOSE_DOORBELLS")) flags = MAP_PRIVATE;
  return (void *)syscall(SYS_mmap, address, size, protection, flags, device ? device->memory : fd,
                         offset);
}
void *mmap64(void *address, size_t size, int protection, int flags, int fd, off64_t offset)
    ALIAS(mmap);
