// A stand-in for libcxi.so.1, with the functions that Tautline uses. The model plays the kernel.
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../model/call.h"
#include "calls.h"

struct object {
    uint8_t public[sizeof((struct call *)0)->data];
    int socket;
    uint64_t number;
    char *mapping;
    size_t mapped;
};

static uint64_t number_of(const struct object *object) { return object ? object->number : 0; }

static int make(int socket, struct call call, size_t mapped, struct object **made) {
    int memory = -1, code = call_model(socket, &call, &memory);
    if (code)
        return code;
    struct object *object = *made = calloc(1, sizeof *object);
    *object = (struct object){.socket = socket, .number = call.arg[0], .mapped = mapped};
    memcpy(object->public, call.data, sizeof call.data);
    if (mapped) {
        object->mapping = mmap(NULL, mapped, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
        close(memory);
    }
    return 0;
}

static struct call with_options(enum kind kind, struct object *first, struct object *second,
                                const void *options, size_t len) {
    struct call call = {.code = kind, .arg = {number_of(first), number_of(second)}};
    if ((uintptr_t)options % 4)
        abort();
    memcpy(call.data, options, len);
    return call;
}

static int destroy(struct object *object, enum kind kind) {
    struct call call = {.code = CALL_DESTROY, .arg = {object->number, kind}};
    int code = call_model(object->socket, &call, NULL);
    if (object->mapped)
        munmap(object->mapping, object->mapped);
    free(object);
    return code;
}

int cxil_open_device(uint32_t unit, struct object **device) {
    char path[32];
    snprintf(path, sizeof path, DEVICE_PATH "%u", unit);
    int socket = call_connect(path, true);
    return socket < 0 ? -errno : make(socket, (struct call){.code = DEVICE}, 0, device);
}

void cxil_close_device(struct object *device) {
    int socket = device->socket;
    destroy(device, DEVICE);
    close(socket);
}

int cxil_alloc_lni(struct object *device, struct object **interface, unsigned service) {
    struct call call = {.code = INTERFACE, .arg = {device->number, 0, service}};
    return make(device->socket, call, 0, interface);
}

int cxil_alloc_cp(struct object *interface, unsigned vni, unsigned class, unsigned type,
                  struct object **profile) {
    struct call call = {.code = PROFILE, .arg = {interface->number, 0, vni, class}};
    return type == traffic_type_default ? make(interface->socket, call, 0, profile) : -EINVAL;
}

int cxil_alloc_domain(struct object *interface, unsigned vni, unsigned pid, struct object **domain) {
    struct call call = {.code = DOMAIN, .arg = {interface->number, 0, vni, pid}};
    return make(interface->socket, call, 0, domain);
}

int cxil_map(struct object *interface, void *start, size_t len, uint32_t flags, void *hints,
             struct object **registration) {
    struct call call = with_options(REGISTRATION, interface, NULL, &flags, sizeof flags);
    call.arg[2] = (uintptr_t)start;
    call.arg[3] = len;
    return hints ? -EINVAL : make(interface->socket, call, 0, registration);
}

int cxil_alloc_evtq(struct object *interface, struct object *memory, const void *options,
                    void *event_wait, void *status_wait, struct object **queue) {
    if (event_wait || status_wait)
        return -EINVAL;
    memset((void *)get(options, event_queue_options_start), 0,
           get(options, event_queue_options_length));
    struct call call = with_options(EVENT_QUEUE, interface, memory, options, event_queue_options_size);
    int code = make(interface->socket, call, PAGE, queue);
    if (!code)
        set(*queue, event_queue_info_doorbell, (uintptr_t)(*queue)->mapping);
    return code;
}

int cxil_alloc_cmdq(struct object *interface, struct object *events, const void *options,
                    struct object **queue) {
    struct call call =
        with_options(COMMAND_QUEUE, interface, events, options, command_queue_options_size);
    size_t len = PAGE + get(options, command_queue_options_slots) * SLOT;
    int code = make(interface->socket, call, len, queue);
    if (!code) {
        uintptr_t launch = (uintptr_t)(*queue)->mapping;
        set(*queue, command_queue_info_doorbell, launch);
        set(*queue, command_queue_info_window_64, launch + WINDOW_64);
        set(*queue, command_queue_info_window_128, launch + WINDOW_128);
        set(*queue, command_queue_info_start, launch + PAGE);
    }
    return code;
}

int cxil_alloc_pte(struct object *interface, struct object *events, const void *options,
                   struct object **portal) {
    struct call call = with_options(PORTAL, interface, events, options, portal_options_size);
    return make(interface->socket, call, 0, portal);
}

int cxil_map_pte(struct object *portal, struct object *domain, unsigned index, bool is_multicast,
                 struct object **map) {
    struct call call = {.code = PORTAL_MAP, .arg = {portal->number, domain->number, index}};
    return is_multicast ? -EINVAL : make(portal->socket, call, 0, map);
}

int cxil_invalidate_pte_le(struct object *portal, unsigned buffer, unsigned list) {
    struct call call = {.code = CALL_INVALIDATE, .arg = {portal->number, buffer}};
    return list == list_priority ? call_model(portal->socket, &call, NULL) : -EINVAL;
}

#define DESTRUCTOR(name, kind)                                                                     \
    int cxil_##name(struct object *object) { return destroy(object, kind); }

DESTRUCTOR(destroy_lni, INTERFACE)
DESTRUCTOR(destroy_cp, PROFILE)
DESTRUCTOR(destroy_domain, DOMAIN)
DESTRUCTOR(unmap, REGISTRATION)
DESTRUCTOR(destroy_evtq, EVENT_QUEUE)
DESTRUCTOR(destroy_cmdq, COMMAND_QUEUE)
DESTRUCTOR(destroy_pte, PORTAL)
DESTRUCTOR(unmap_pte, PORTAL_MAP)
