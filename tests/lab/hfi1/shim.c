// Preloaded into a program, this passes its system calls on an hfi1 device to the model.
#undef _FORTIFY_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/hfi/hfi1_user.h>
#include <stdarg.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "../model/call.h"
#include "calls.h"

#define ALSO(name, original) extern typeof(name) name __attribute__((alias(#original)))

static bool is_device_path(const char *path) {
    return !strncmp(path, DEVICE_PATH, strlen(DEVICE_PATH));
}

static bool is_device(int fd) {
    struct sockaddr_un peer = {0};
    socklen_t len = sizeof peer;
    int error = errno;
    bool found = fd >= 0 && !getpeername(fd, (struct sockaddr *)&peer, &len) &&
                 peer.sun_family == AF_UNIX && is_device_path(peer.sun_path);
    errno = error;
    return found;
}

static int with_errno(int code) {
    if (code >= 0)
        return code;
    errno = -code;
    return -1;
}

int open(const char *path, int flags, ...) {
    if (is_device_path(path))
        return call_connect(path, flags & O_CLOEXEC);
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}
ALSO(open64, open);

int __open_2(const char *path, int flags) { return open(path, flags, 0); }

int ioctl(int fd, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (!is_device(fd))
        return syscall(SYS_ioctl, fd, request, argument);

    struct call call = {.code = CALL_IOCTL, .arg = {request}};
    size_t len = _IOC_SIZE(request);
    if (len > sizeof call.data)
        return with_errno(-EINVAL);
    if (len)
        memcpy(call.data, argument, len);
    int code = call_model(fd, &call, NULL);
    // The direction in the numbers of the last two is wrong.
    if (request == HFI1_IOCTL_GET_VERS || request == HFI1_IOCTL_CTXT_INFO ||
        request == HFI1_IOCTL_USER_INFO)
        memcpy(argument, call.data, len);
    return with_errno(code);
}

void *mmap(void *start, size_t len, int protection, int flags, int fd, off_t offset) {
    if (!is_device(fd))
        return (void *)syscall(SYS_mmap, start, len, protection, flags, fd, offset);
    struct call call = {.code = CALL_MMAP, .arg = {offset, len, protection, flags}};
    int memory;
    if (with_errno(call_model(fd, &call, &memory)))
        return MAP_FAILED;
    start = (void *)syscall(SYS_mmap, start, len, protection, flags & ~MAP_LOCKED, memory, 0);
    close(memory);
    return start;
}
ALSO(mmap64, mmap);

// glibc 2.36 declares `fds` write-only by mistake.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"

// The kernel arms the interrupt whenever it polls the file. The model sees only this way of polling.
int poll(struct pollfd *fds, nfds_t count, int timeout_ms) {
    if (count == 1 && is_device(fds->fd)) {
        struct call call = {.code = CALL_POLL};
        if (with_errno(call_model(fds->fd, &call, NULL)))
            return -1;
        if (call.arg[0]) {
            fds->revents = POLLIN;
            return 1;
        }
    }
    struct timespec timeout = {timeout_ms / 1000, timeout_ms % 1000 * 1000000};
    return ppoll(fds, count, timeout_ms < 0 ? NULL : &timeout, NULL);
}
