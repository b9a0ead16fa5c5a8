#include "call.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

union rights {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

bool call_send(int socket, const struct call *call, int passed) {
    struct iovec part = {(void *)call, sizeof *call};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    union rights rights = {.bytes = {0}};
    if (passed >= 0) {
        rights.header.cmsg_len = CMSG_LEN(sizeof passed);
        rights.header.cmsg_level = SOL_SOCKET;
        rights.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&rights.header), &passed, sizeof passed);
        message.msg_control = &rights;
        message.msg_controllen = sizeof rights;
    }
    return TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_NOSIGNAL)) == sizeof *call;
}

bool call_receive(int socket, struct call *call, int *passed) {
    struct iovec part = {call, sizeof *call};
    union rights rights;
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    if (TEMP_FAILURE_RETRY(recvmsg(socket, &message, MSG_CMSG_CLOEXEC)) != sizeof *call)
        return false;
    if (passed && message.msg_controllen)
        memcpy(passed, CMSG_DATA(&rights.header), sizeof *passed);
    return true;
}

int call_connect(const char *path, bool close_on_exec) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | (close_on_exec ? SOCK_CLOEXEC : 0), 0);
    if (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof address)) {
        close(fd);
        return -1;
    }
    return fd;
}

int call_model(int socket, struct call *call, int *passed) {
    if (!call_send(socket, call, -1))
        return -EIO;
    do {
        if (!call_receive(socket, call, passed))
            return -EIO;
    } while (call->code == CALL_INTERRUPT);
    return call->code;
}
