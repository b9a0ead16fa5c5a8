// The kernel driver: the ioctls, mappings and poll of file_ops.c, with the same refusals.
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "calls.h"
#include "nic.h"

#define TOKEN_MAGIC 0xdabbad00ull
#define VERSION (HFI1_USER_SWMAJOR << HFI1_SWMAJOR_SHIFT | HFI1_USER_SWMINOR)
#define SDMA_RING 128

const char device_path[] = DEVICE_PATH;

struct settings settings = {
    .credits = 160,
    .headers = 2048,
    .eager_buffers = 32,
    .eager_size = 256 << 10,
    .contexts = CONTEXTS,
    .chip = 3,
    .flags = HFI1_CAP_MULTI_PKT_EGR | HFI1_CAP_EXTENDED_PSN | HFI1_CAP_PKEY_CHECK | HFI1_CAP_SDMA,
};

#define SETTING(name) {#name, &settings.name}
const struct setting device_settings[] = {
    SETTING(credits),  SETTING(headers), SETTING(eager_buffers), SETTING(eager_size),
    SETTING(contexts), SETTING(chip),    SETTING(flags),         SETTING(lose),
    SETTING(corrupt),  SETTING(halt),    SETTING(freeze),        SETTING(fail_after),
    SETTING(stall),    {0},
};

struct file *owners[UNITS][FIRST_CONTEXT + CONTEXTS];

struct file *device_open(int unit, int socket, pid_t process) {
    (void)process;
    struct file *file = calloc(1, sizeof *file);
    *file = (struct file){.unit = unit, .socket = socket};
    return file;
}

void device_close(struct file *file) {
    owners[file->unit][file->context] = NULL;
    for (int region = 0; region < REGIONS; region++)
        if (file->regions[region].len) {
            munmap(file->regions[region].memory, file->regions[region].len);
            close(file->regions[region].fd);
        }
    free(file);
}

static size_t whole_pages(size_t len) { return (len + PAGE - 1) / PAGE * PAGE; }

static int assign_context(struct file *file, const struct hfi1_user_info *user) {
    if (file->context || user->subctxt_cnt)
        return -EINVAL;
    if (user->userversion >> HFI1_SWMAJOR_SHIFT != HFI1_USER_SWMAJOR)
        return -ENODEV;
    int context = FIRST_CONTEXT;
    while (context < FIRST_CONTEXT + settings.contexts && owners[file->unit][context])
        context++;
    if (context == FIRST_CONTEXT + settings.contexts)
        return -EBUSY;
    file->context = context;
    owners[file->unit][context] = file;

    const size_t lengths[REGIONS] = {
        [PIO] = settings.credits * BLOCK_WORDS * 8,
        [PIO_START] = settings.credits * BLOCK_WORDS * 8,
        [HEADERS] = settings.headers * HEADER_ENTRY,
        [PAYLOADS] = settings.eager_buffers * settings.eager_size,
        [CREDITS] = PAGE,
        [REGISTERS] = PAGE,
        [EVENTS] = PAGE,
        [STATUS] = PAGE,
        [SDMA_COMPLETIONS] = SDMA_RING * sizeof(struct hfi1_sdma_comp_entry),
    };
    for (int region = 0; region < REGIONS; region++) {
        size_t len = file->regions[region].len = whole_pages(lengths[region]);
        if (len)
            file->regions[region].memory = shared_memory(len, &file->regions[region].fd);
    }
    words(file, STATUS)[0] = HFI1_STATUS_INITTED | HFI1_STATUS_CHIP_PRESENT;
    words(file, STATUS)[1] = HFI1_STATUS_IB_READY | HFI1_STATUS_IB_CONF;
    nic_enable_send(file);
    nic_enable_receive(file);
    return 0;
}

static struct hfi1_ctxt_info context_info(const struct file *file) {
    return (struct hfi1_ctxt_info){
        .runtime_flags = settings.flags,
        .rcvegr_size = settings.eager_size,
        .num_active = UNITS,
        .unit = file->unit,
        .ctxt = file->context,
        .rcvtids = 2048,
        .credits = settings.credits,
        .rec_cpu = 0xffff,
        .send_ctxt = file->context + 1,
        .egrtids = settings.eager_buffers,
        .rcvhdrq_cnt = settings.headers,
        .rcvhdrq_entsize = HEADER_ENTRY,
        .sdma_ring_size = SDMA_RING,
    };
}

static uint64_t token(const struct file *file, enum region region) {
    return TOKEN_MAGIC << 32 | region << 24 | file->context << 16;
}

static struct hfi1_base_info base_info(const struct file *file) {
    return (struct hfi1_base_info){
        .hw_version = settings.chip << 24 | 0x020710,
        .sw_version = VERSION,
        .jkey = JOB_KEY,
        .bthqp = KDETH_QP,
        .sc_credits_addr = token(file, CREDITS) | CREDIT_OFFSET,
        .pio_bufbase_sop = token(file, PIO_START),
        .pio_bufbase = token(file, PIO),
        .rcvhdr_bufbase = token(file, HEADERS),
        .rcvegr_bufbase = token(file, PAYLOADS),
        .sdma_comp_bufbase = token(file, SDMA_COMPLETIONS),
        .user_regbase = token(file, REGISTERS),
        .events_bufbase = token(file, EVENTS) | EVENTS_OFFSET,
        .status_bufbase = token(file, STATUS),
    };
}

static int reset_context(struct file *file) {
    if (!file->halted) {
        violation("a running context was reset, which blocks for a second");
        return -ENOLCK;
    }
    count("resets");
    if (file->frozen)
        nic_enable_receive(file);
    nic_enable_send(file);
    return 0;
}

static int ioctl_on(struct file *file, uint32_t request, void *argument) {
    if (!file->context && request != HFI1_IOCTL_ASSIGN_CTXT && request != HFI1_IOCTL_GET_VERS)
        return -EINVAL;
    switch (request) {
    case HFI1_IOCTL_GET_VERS:
        *(int *)argument = VERSION;
        return 0;
    case HFI1_IOCTL_ASSIGN_CTXT:
        return assign_context(file, argument);
    case HFI1_IOCTL_CTXT_INFO:
        *(struct hfi1_ctxt_info *)argument = context_info(file);
        return 0;
    case HFI1_IOCTL_USER_INFO:
        *(struct hfi1_base_info *)argument = base_info(file);
        return 0;
    case HFI1_IOCTL_SET_PKEY:
        if (!(settings.flags & HFI1_CAP_PKEY_CHECK))
            return -EPERM;
        if (*(uint16_t *)argument != PARTITION_KEY)
            return (*(uint16_t *)argument & 0x7fff) == 0x7fff ? -EINVAL : -ENOENT;
        file->partition_key = PARTITION_KEY;
        return 0;
    case HFI1_IOCTL_CREDIT_UPD:
        nic_return_credits(file);
        return 0;
    case HFI1_IOCTL_POLL_TYPE:
        return 0;
    case HFI1_IOCTL_ACK_EVENT:
        words(file, EVENTS)[EVENTS_OFFSET / 8] &= ~*(uint64_t *)argument;
        return 0;
    case HFI1_IOCTL_CTXT_RESET:
        return reset_context(file);
    default:
        return -EINVAL;
    }
}

static int map(const struct file *file, const uint64_t arg[4], int *fd) {
    uint64_t offset = arg[0], len = arg[1], protection = arg[2], flags = arg[3];
    enum region region = offset >> 24 & 0xf;
    if (region >= REGIONS || offset != token(file, region) || !(flags & MAP_SHARED) ||
        !file->regions[region].len || whole_pages(len) != file->regions[region].len)
        return -EINVAL;
    if (protection & PROT_WRITE && (region == CREDITS || region == PAYLOADS || region == STATUS))
        return -EPERM;
    *fd = file->regions[region].fd;
    return 0;
}

// An empty queue arms the receive interrupt, for one packet.
static bool poll_on(struct file *file) {
    volatile uint64_t *registers = words(file, REGISTERS);
    file->interrupted = false;
    file->waiting = file->context && (uint32_t)registers[ur_rcvhdrhead] == registers[ur_rcvhdrtail];
    return !file->waiting;
}

void device_call(struct file *file, struct call *call) {
    int passed = -1;
    switch (call->code) {
    case CALL_IOCTL:
        call->code = ioctl_on(file, call->arg[0], call->data);
        break;
    case CALL_MMAP:
        call->code = map(file, call->arg, &passed);
        break;
    default:
        call->arg[0] = poll_on(file);
        call->code = 0;
    }
    call_send(file->socket, call, passed);
    // The caller skipped the interrupt on its way to the reply.
    if (file->interrupted)
        nic_interrupt(file);
}
