// The kernel driver: objects, their order of destruction, and address translation.
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "nic.h"

const char device_path[] = DEVICE_PATH;

struct settings settings = {.retry_handler = 1, .list_entries = 16384, .portals = OBJECTS};

#define SETTING(name) {#name, &settings.name}
const struct setting device_settings[] = {
    SETTING(retry_handler),  SETTING(list_entries), SETTING(portals), SETTING(refuse),
    SETTING(overflow_after), SETTING(cut_after),    SETTING(decline), SETTING(stutter),
    {0},
};

struct object objects[OBJECTS];
unsigned objects_end = 1;

// What each kind of object is made from; -1 for nothing.
static const int needed[][2] = {
    [DEVICE] = {-1, -1},
    [INTERFACE] = {DEVICE, -1},
    [PROFILE] = {INTERFACE, -1},
    [DOMAIN] = {INTERFACE, -1},
    [REGISTRATION] = {INTERFACE, -1},
    [EVENT_QUEUE] = {INTERFACE, REGISTRATION},
    [COMMAND_QUEUE] = {INTERFACE, EVENT_QUEUE},
    [PORTAL] = {INTERFACE, EVENT_QUEUE},
    [PORTAL_MAP] = {PORTAL, DOMAIN},
    [WAIT] = {INTERFACE, -1},
};

struct object *object_of(const struct file *file, uint64_t number, enum kind kind) {
    struct object *object = &objects[number % OBJECTS];
    return number < OBJECTS && object->file == file && object->kind == kind ? object : NULL;
}

uint64_t translate(const struct file *file, uint64_t context, uint64_t io_address, uint64_t len,
                   uint32_t access) {
    EACH(object, REGISTRATION) {
        uint64_t offset = io_address - object->registration.io_address;
        if (object->file == file && context == ADDRESS_CONTEXT && offset < object->registration.len &&
            len <= object->registration.len - offset && object->registration.flags & access)
            return object->registration.address + offset;
    }
    return 0;
}

bool dma(const struct file *file, bool writes, uint64_t address, void *bytes, size_t len) {
    struct iovec here = {bytes, len}, there = {(void *)address, len};
    ssize_t moved = (writes ? process_vm_writev : process_vm_readv)(file->process, &here, 1, &there, 1, 0);
    if (moved != (ssize_t)len && (moved >= 0 || errno != ESRCH))
        violation("registered memory was unmapped or protected while the NIC had it");
    return moved == (ssize_t)len;
}

struct file *device_open(int unit, int socket, pid_t process) {
    struct file *file = malloc(sizeof *file);
    *file = (struct file){unit, socket, process};
    return file;
}

static void discard(struct object *object) {
    if (object->kind == PORTAL)
        portal_clear(object);
    if (object->kind == WAIT)
        close(object->interrupts), close(object->memory);
    if (object->mapped) {
        munmap(object->mapping, object->mapped);
        close(object->memory);
    }
    *object = (struct object){0};
}

void device_close(struct file *file) {
    for (unsigned number = 0; number < objects_end; number++)
        if (objects[number].file == file)
            discard(&objects[number]);
    free(file);
}

static int destroy(struct object *object) {
    if (!object || object->users) {
        violation("an object was destroyed twice, or before those that use it");
        return -EBUSY;
    }
    for (int index = 0; index < 2; index++)
        if (object->needs[index])
            object->needs[index]->users--;
    discard(object);
    return 0;
}

static bool is_pid_taken(const struct object *wanted) {
    EACH(other, DOMAIN) {
        if (other->file->unit == wanted->file->unit && other->network.vni == wanted->network.vni &&
            other->network.pid == wanted->network.pid)
            return true;
    }
    return false;
}

static int set_up_events(struct object *object, const uint8_t *options) {
    uint64_t address = get(options, event_queue_options_start);
    uint64_t len = get(options, event_queue_options_length);
    uint64_t reserved = get(options, event_queue_options_reserved_slots);
    const struct object *memory = object->needs[1];
    if (address != memory->registration.address || len > memory->registration.len || len % PAGE ||
        !(memory->registration.flags & map_flag_write) || reserved + SPARE_EVENT_SLOTS >= len / SLOT ||
        !(get(options, event_queue_options_long_target_events) || execute_more))
        return -EINVAL;
    object->events.address = address;
    object->events.len = len;
    object->events.reserved = reserved;
    object->events.write = FIRST_EVENT_BYTE;
    object->mapping = shared_memory(object->mapped = PAGE, &object->memory);
    set(object->mapping, event_state_word_slot, FIRST_EVENT_BYTE / SLOT);
    return 0;
}

static int set_up_commands(struct object *object, const uint8_t *options) {
    object->commands.len = get(options, command_queue_options_slots) * SLOT;
    object->commands.transmits = get(options, command_queue_options_transmits);
    EACH(profile, PROFILE) {
        if (profile->file == object->file && get(options, command_queue_options_profile) == PROFILE_ID)
            object->commands.profile = profile;
    }
    if (object->commands.len % PAGE || (object->commands.transmits && !object->commands.profile))
        return -EINVAL;
    object->mapping = shared_memory(object->mapped = PAGE + object->commands.len, &object->memory);
    for (int word = 0; word < PAGE / 8; word++)
        ((uint64_t *)object->mapping)[word] = unwritten;
    object->commands.read = object->commands.announced = FIRST_COMMAND_SLOT * SLOT;
    set(object->mapping + PAGE, command_status_word_slot, FIRST_COMMAND_SLOT);
    return 0;
}

// The driver's file in sysfs signals with POLLPRI, as urgent data does.
static int set_up_wait(struct object *object) {
    struct sockaddr_in at = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    object->interrupts = socket(AF_INET, SOCK_STREAM, 0);
    bool failed = bind(listener, &at, sizeof at) || listen(listener, 1) ||
                  getsockname(listener, &at, &(socklen_t){sizeof at}) ||
                  setsockopt(object->interrupts, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) ||
                  connect(object->interrupts, &at, sizeof at) ||
                  (object->memory = accept(listener, NULL, NULL)) < 0;
    close(listener);
    return failed ? -EIO : 0;
}

// Fills in what is particular to the object's kind, and its public part.
static int set_up(struct object *object, unsigned number, const struct call *call, void *public) {
    static uint64_t next_io_address = 1ull << 44;
    int unit = object->file->unit;
    long portals = 0;
    switch (object->kind) {
    case DEVICE:
        set(public, device_info_nid, NID(unit));
        set(public, device_info_pid_bits, PID_BITS);
        set(public, device_info_min_free_shift, MIN_FREE_SHIFT);
        set(public, device_info_retry_queue, settings.retry_handler);
        return 0;
    case INTERFACE:
        return call->arg[2] == SERVICE(unit) ? 0 : -EINVAL;
    case PROFILE:
        object->network.vni = call->arg[2];
        set(public, profile_info_id, PROFILE_ID);
        return call->arg[2] - FIRST_VNI < VNIS && call->arg[3] == traffic_class_best_effort ? 0 : -EINVAL;
    case DOMAIN:
        object->network.vni = call->arg[2];
        for (object->network.pid = pid_any - 1; is_pid_taken(object);)
            object->network.pid--;
        set(public, domain_info_pid, object->network.pid);
        return call->arg[2] - FIRST_VNI < VNIS && call->arg[3] == pid_any ? 0 : -EINVAL;
    case REGISTRATION:
        count("registrations");
        memcpy(&object->registration.flags, call->data, sizeof object->registration.flags);
        object->registration.address = call->arg[2] / PAGE * PAGE;
        object->registration.len = (call->arg[2] % PAGE + call->arg[3] + PAGE - 1) / PAGE * PAGE;
        object->registration.io_address = next_io_address;
        next_io_address += object->registration.len + PAGE;
        set(public, memory_info_io_address, object->registration.io_address);
        set(public, memory_info_address, object->registration.address);
        set(public, memory_info_address_context, ADDRESS_CONTEXT);
        return call->arg[3] && object->registration.flags & map_flag_pin ? 0 : -EINVAL;
    case EVENT_QUEUE:
        set(public, event_queue_info_number, number);
        object->events.wait = object_of(object->file, call->arg[2], WAIT);
        return set_up_events(object, call->data);
    case WAIT:
        return set_up_wait(object);
    case COMMAND_QUEUE:
        set(public, command_queue_info_slots, get(call->data, command_queue_options_slots));
        return set_up_commands(object, call->data);
    case PORTAL:
        set(public, portal_info_number, number);
        EACH(other, PORTAL) portals++;
        if (portals >= settings.portals)
            return -ENOSPC;
        return get(call->data, portal_options_matching) || execute_more ? 0 : -EINVAL;
    default:
        object->index = call->arg[2];
        return 0;
    }
}

static int make(struct file *file, struct call *call, int *passed) {
    struct object object = {.file = file, .kind = call->code};
    for (int index = 0; index < 2; index++) {
        int kind = needed[object.kind][index];
        // A command queue may do without an event queue for its errors.
        bool is_needed = kind >= 0 && !(object.kind == COMMAND_QUEUE && index == 1 && !call->arg[1]);
        if (is_needed && !(object.needs[index] = object_of(file, call->arg[index], kind)))
            return -EINVAL;
    }
    unsigned number = 1;
    while (number < OBJECTS && objects[number].file)
        number++;
    uint8_t public[sizeof call->data] = {0};
    int code = number < OBJECTS ? set_up(&object, number, call, public) : -ENOSPC;
    if (code)
        return code;
    for (int index = 0; index < 2; index++)
        if (object.needs[index])
            object.needs[index]->users++;
    objects[number] = object;
    objects_end += number == objects_end;
    call->arg[0] = number;
    memcpy(call->data, public, sizeof public);
    *passed = object.mapped || object.kind == WAIT ? object.memory : -1;
    return 0;
}

static int invalidate(const struct object *portal) {
    count("invalidations");
    return portal ? 0 : -EINVAL;
}

void device_call(struct file *file, struct call *call) {
    int passed = -1;
    if (call->code == CALL_DESTROY)
        call->code = destroy(object_of(file, call->arg[0], call->arg[1]));
    else if (call->code == CALL_INVALIDATE)
        call->code = invalidate(object_of(file, call->arg[0], PORTAL));
    else
        call->code = make(file, call, &passed);
    call_send(file->socket, call, passed);
}
