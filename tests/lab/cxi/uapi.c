// Preloaded under HPE's own libcxi, this hands its system calls to the model. It needs HPE's headers.
#undef _FORTIFY_SOURCE
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <libcxi.h>

#include "nic.h"

#define ALSO(name, original) extern typeof(name) name __attribute__((alias(#original)))
#define DESCRIPTORS 1024

// By descriptor, the device's number with the model. By number, the descriptor that came with it.
static uint64_t devices[DESCRIPTORS];
static struct cxi_dev_info_use descriptions[DESCRIPTORS];
static int passed[OBJECTS];

static bool is_device(int fd) { return fd >= 0 && fd < DESCRIPTORS && devices[fd]; }

static int make(int fd, struct call *call, const void *options, size_t len) {
    int memory = -1;
    memcpy(call->data, options, len);
    int code = call_model(fd, call, &memory);
    if (!code)
        passed[call->arg[0]] = memory;
    return code;
}

static int destroy(int fd, uint64_t number, enum kind kind) {
    if (passed[number] >= 0)
        syscall(SYS_close, passed[number]);
    return call_model(fd, &(struct call){.code = CALL_DESTROY, .arg = {number, kind}}, NULL);
}

int open(const char *path, int flags, ...) {
    unsigned wait;
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    if (sscanf(path, "/sys/class/cxi_user/cxi%*u/clients/%*u/wait/%u/intr", &wait) == 1)
        return dup(passed[wait]);
    if (strncmp(path, DEVICE_PATH, strlen(DEVICE_PATH)))
        return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
    struct call call = {.code = DEVICE};
    int fd = call_connect(path, true);
    if (fd < 0 || fd >= DESCRIPTORS || make(fd, &call, "", 0))
        return -1;
    devices[fd] = call.arg[0];
    descriptions[fd] = (struct cxi_dev_info_use){
        .nid = get(call.data, device_info_nid), .pid_bits = PID_BITS,
        .min_free_shift = MIN_FREE_SHIFT, .pct_eq = get(call.data, device_info_retry_queue)};
    return fd;
}
ALSO(open64, open);

int close(int fd) {
    if (is_device(fd))
        destroy(fd, devices[fd], DEVICE), devices[fd] = 0;
    return syscall(SYS_close, fd);
}

// Reading the wait object's file clears its interrupt.
ssize_t pread(int fd, void *bytes, size_t len, off_t offset) {
    char rest[256];
    if (recv(fd, rest, 1, MSG_OOB | MSG_DONTWAIT) < 0 && errno == ENOTSOCK)
        return syscall(SYS_pread64, fd, bytes, len, offset);
    return recv(fd, rest, sizeof rest, MSG_DONTWAIT);
}

// An offset is an object's number, and then a page of the memory that came with it.
void *mmap(void *start, size_t len, int protection, int flags, int fd, off_t offset) {
    // A counter's doorbell, which the model does not watch.
    if (is_device(fd) && !offset)
        fd = -1, flags |= MAP_ANONYMOUS;
    if (is_device(fd))
        fd = passed[offset >> 32], offset &= UINT32_MAX;
    return (void *)syscall(SYS_mmap, start, len, protection, flags, fd, offset);
}
ALSO(mmap64, mmap);

static int run(int fd, const void *command) {
    struct call call;
    int code;
#define IN(name) ((const struct cxi_##name##_cmd *)command)
#define OUT(name, answer) ((struct cxi_##answer##_resp *)IN(name)->resp)
#define MAKE(kind, options, len, ...)                                                              \
    if (call = (struct call){.code = kind, .arg = {__VA_ARGS__}}, (code = make(fd, &call, options, len))) \
    return code
    switch (*(const enum cxi_command_opcode *)command) {
    case CXI_OP_DEV_INFO_GET:
        OUT(dev_info_get, dev_info_get)->devinfo = descriptions[fd];
        return 0;
    case CXI_OP_SVC_LIST_GET:
        OUT(svc_list_get, svc_list_get)->count = 2;
        for (unsigned index = 0; index < IN(svc_list_get)->count; index++)
            IN(svc_list_get)->svc_list[index] = (struct cxi_svc_desc){
                .enable = 1, .restricted_members = 1, .restricted_vnis = 1, .num_vld_vnis = 1,
                .vnis = {FIRST_VNI}, .members[1] = {{.uid = geteuid() + !index}, CXI_SVC_MEMBER_UID},
                .svc_id = index * SERVICE(descriptions[fd].nid - NID(0))};
        return 0;
    case CXI_OP_SVC_GET:
        OUT(svc_get, svc_get)->svc_desc = (struct cxi_svc_desc){
            .enable = 1, .restricted_vnis = 1, .num_vld_vnis = 1, .vnis = {FIRST_VNI}, .svc_id = IN(svc_get)->svc_id};
        return 0;
    case CXI_OP_CT_ALLOC:
        *OUT(ct_alloc, ct_alloc) = (struct cxi_ct_alloc_resp){.ctn = IN(ct_alloc)->lni, .doorbell.size = PAGE};
        return 0;
    case CXI_OP_CT_FREE: return 0;
    case CXI_OP_LNI_ALLOC:
        MAKE(INTERFACE, "", 0, devices[fd], 0, IN(lni_alloc)->svc_id);
        OUT(lni_alloc, lni_alloc)->lni = call.arg[0];
        return 0;
    case CXI_OP_TRIG_CP_ALLOC:
        MAKE(PROFILE, "", 0, IN(trig_cp_alloc)->lni, 0, IN(trig_cp_alloc)->vni, IN(trig_cp_alloc)->tc);
        *OUT(trig_cp_alloc, cp_alloc) = (struct cxi_cp_alloc_resp){call.arg[0], PROFILE_ID};
        return 0;
    case CXI_OP_DOMAIN_ALLOC:
        MAKE(DOMAIN, "", 0, IN(domain_alloc)->lni, 0, IN(domain_alloc)->vni, IN(domain_alloc)->pid);
        *OUT(domain_alloc, domain_alloc) =
            (struct cxi_domain_alloc_resp){call.arg[0], IN(domain_alloc)->vni, get(call.data, domain_info_pid)};
        return 0;
    case CXI_OP_ATU_MAP:
        MAKE(REGISTRATION, &IN(atu_map)->flags, 4, IN(atu_map)->lni, 0, IN(atu_map)->va, IN(atu_map)->len);
        *OUT(atu_map, atu_map) = (struct cxi_atu_map_resp){
            call.arg[0], {.iova = get(call.data, memory_info_io_address), .len = IN(atu_map)->len,
                          .va = get(call.data, memory_info_address), .lac = ADDRESS_CONTEXT}};
        return 0;
    case CXI_OP_WAIT_ALLOC:
        MAKE(WAIT, "", 0, IN(wait_alloc)->lni);
        OUT(wait_alloc, wait_alloc)->wait = call.arg[0];
        return 0;
    case CXI_OP_EQ_ALLOC:
        MAKE(EVENT_QUEUE, &IN(eq_alloc)->attr, sizeof IN(eq_alloc)->attr, IN(eq_alloc)->lni,
             IN(eq_alloc)->queue_md, IN(eq_alloc)->event_wait);
        *OUT(eq_alloc, eq_alloc) = (struct cxi_eq_alloc_resp){call.arg[0], {call.arg[0] << 32, PAGE}};
        return 0;
    case CXI_OP_CQ_ALLOC_BUF: {
        struct cxi_cq_alloc_opts options[] = {IN(cq_alloc_buf)->opts.opts};
        unsigned events = IN(cq_alloc_buf)->eq == C_EQ_NONE ? 0 : IN(cq_alloc_buf)->eq;
        // HPE's tools leave this 0, the number of a real NIC's first profile.
        if (options->flags & CXI_CQ_TX_WITH_TRIG_CMDS)
            options->lcid = PROFILE_ID;
        // The driver gives whole pages.
        options->count += -options->count % (PAGE / SLOT);
        MAKE(COMMAND_QUEUE, options, sizeof *options, IN(cq_alloc_buf)->lni, events);
        *OUT(cq_alloc_buf, cq_alloc) = (struct cxi_cq_alloc_resp){
            call.arg[0], options->count, {call.arg[0] << 32 | PAGE, options->count * SLOT}, {call.arg[0] << 32, PAGE}};
        return 0;
    }
    case CXI_OP_PTE_ALLOC:
        MAKE(PORTAL, &IN(pte_alloc)->opts, sizeof IN(pte_alloc)->opts, IN(pte_alloc)->lni_hndl, IN(pte_alloc)->evtq_hndl);
        OUT(pte_alloc, pte_alloc)->pte_number = call.arg[0];
        return 0;
    case CXI_OP_PTE_MAP:
        MAKE(PORTAL_MAP, "", 0, IN(pte_map)->pte_number, IN(pte_map)->domain_hndl, IN(pte_map)->pid_offset);
        OUT(pte_map, pte_map)->pte_index = call.arg[0];
        return 0;
    case CXI_OP_PTE_LE_INVALIDATE:
        return call_model(fd, &(struct call){.code = CALL_INVALIDATE, .arg = {IN(pte_le_invalidate)->pte_index}}, NULL);
    case CXI_OP_PTE_UNMAP: return destroy(fd, IN(pte_unmap)->pte_index, PORTAL_MAP);
    case CXI_OP_PTE_FREE: return destroy(fd, IN(pte_free)->pte_number, PORTAL);
    case CXI_OP_CQ_FREE: return destroy(fd, IN(cq_free)->cq, COMMAND_QUEUE);
    case CXI_OP_EQ_FREE: return destroy(fd, IN(eq_free)->eq, EVENT_QUEUE);
    case CXI_OP_WAIT_FREE: return destroy(fd, IN(wait_free)->wait, WAIT);
    case CXI_OP_ATU_UNMAP: return destroy(fd, IN(atu_unmap)->id, REGISTRATION);
    case CXI_OP_DOMAIN_FREE: return destroy(fd, IN(domain_free)->domain, DOMAIN);
    case CXI_OP_CP_FREE: return destroy(fd, IN(cp_free)->cp_hndl, PROFILE);
    case CXI_OP_LNI_FREE: return destroy(fd, IN(lni_free)->lni, INTERFACE);
    default: return -EOPNOTSUPP;
    }
}

ssize_t write(int fd, const void *bytes, size_t len) {
    if (!is_device(fd))
        return syscall(SYS_write, fd, bytes, len);
    int code = run(fd, bytes);
    if (code)
        errno = -code;
    return code ? -1 : (ssize_t)len;
}
