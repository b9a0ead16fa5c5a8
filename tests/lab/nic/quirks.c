/* Preloaded to make libibverbs treat inline data as other vendors' drivers do.
 *
 * NIC_QUIRK=none grants none, as rdmavt does. NIC_QUIRK=96 refuses more than that and leaves errno
 * alone, as bnxt_re did. With NIC_QUIRK=ordering, each registration says whether it is relaxed,
 * which libibverbs tells only a kernel that takes ioctls. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct ibv_qp *(*real_create)(struct ibv_pd *, struct ibv_qp_init_attr *);
static int (*real_post)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);

static int post(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **bad) {
  return request->send_flags & IBV_SEND_INLINE ? EINVAL : real_post(qp, request, bad);
}

static int grants_none(void) { return !strcmp(getenv("NIC_QUIRK"), "none"); }

static struct ibv_qp *create(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
  errno = ENOENT;
  if (!grants_none() && wanted->cap.max_inline_data > 96) return NULL;
  struct ibv_qp *qp = real_create(pd, wanted);
  if (grants_none()) wanted->cap.max_inline_data = 0;
  return qp;
}

static struct ibv_context *(*real_open)(struct ibv_device *);

static struct ibv_context *open_device(struct ibv_device *device) {
  struct ibv_context *context = real_open(device);
  if (context && grants_none()) real_post = context->ops.post_send, context->ops.post_send = post;
  return context;
}

static struct ibv_mr *(*real_register)(struct ibv_pd *, void *, size_t, uint64_t, unsigned);

static struct ibv_mr *register_memory(struct ibv_pd *pd, void *start, size_t length, uint64_t known_as,
                                      unsigned access) {
  fprintf(stderr, "%s %s\n", access & IBV_ACCESS_RELAXED_ORDERING ? "relaxed" : "ordered",
          access & IBV_ACCESS_REMOTE_WRITE ? "window" : access & IBV_ACCESS_REMOTE_READ ? "source" : "buffer");
  return real_register(pd, start, length, known_as, access);
}

/* Tautline looks its functions up in the library itself, past anything that is preloaded. */
void *dlsym(void *library, const char *name) {
  void *(*real)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
  void *found = real(library, name);
  if (found && !strcmp(getenv("NIC_QUIRK"), "ordering"))
    return strcmp(name, "ibv_reg_mr_iova2") ? found : (real_register = found, register_memory);
  if (found && !strcmp(name, "ibv_create_qp")) return real_create = found, create;
  if (found && !strcmp(name, "ibv_open_device")) return real_open = found, open_device;
  return found;
}
