// A stand-in for libcxi.so.1, with the functions that Tautline uses. The model plays the kernel.
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../model/call.h"
#include "nic.h"

struct handle {
    uint8_t public[sizeof((struct call *)0)->data];
    int socket, passed;
    uint64_t number;
    char *mapping;
    size_t mapped;
};

static uint64_t number_of(const struct handle *object) { return object ? object->number : 0; }

static int make(int socket, struct call call, size_t mapped, struct handle **made) {
    int memory = -1, code = call_model(socket, &call, &memory);
    if (code)
        return code;
    struct handle *object = *made = calloc(1, sizeof *object);
    *object = (struct handle){.socket = socket, .passed = memory, .number = call.arg[0], .mapped = mapped};
    memcpy(object->public, call.data, sizeof call.data);
    if (mapped) {
        object->mapping = mmap(NULL, mapped, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
        close(memory);
    }
    return 0;
}

static struct call with_options(enum kind kind, struct handle *first, struct handle *second,
                                const void *options, size_t len) {
    struct call call = {.code = kind, .arg = {number_of(first), number_of(second)}};
    if ((uintptr_t)options % 4)
        abort();
    memcpy(call.data, options, len);
    return call;
}

static int destroy(struct handle *object, enum kind kind) {
    struct call call = {.code = CALL_DESTROY, .arg = {object->number, kind}};
    int code = call_model(object->socket, &call, NULL);
    if (object->mapped)
        munmap(object->mapping, object->mapped);
    free(object);
    return code;
}

int cxil_open_device(uint32_t unit, struct handle **device) {
    char path[32];
    snprintf(path, sizeof path, DEVICE_PATH "%u", unit);
    int socket = call_connect(path, true);
    return socket < 0 ? -errno : make(socket, (struct call){.code = DEVICE}, 0, device);
}

void cxil_close_device(struct handle *device) {
    int socket = device->socket;
    destroy(device, DEVICE);
    close(socket);
}

int cxil_alloc_lni(struct handle *device, struct handle **interface, unsigned service) {
    struct call call = {.code = INTERFACE, .arg = {device->number, 0, service}};
    return make(device->socket, call, 0, interface);
}

int cxil_alloc_cp(struct handle *interface, unsigned vni, unsigned class, unsigned type,
                  struct handle **profile) {
    struct call call = {.code = PROFILE, .arg = {interface->number, 0, vni, class}};
    return type == traffic_type_default ? make(interface->socket, call, 0, profile) : -EINVAL;
}

int cxil_alloc_domain(struct handle *interface, unsigned vni, unsigned pid, struct handle **domain) {
    struct call call = {.code = DOMAIN, .arg = {interface->number, 0, vni, pid}};
    return make(interface->socket, call, 0, domain);
}

int cxil_map(struct handle *interface, void *start, size_t len, uint32_t flags, void *hints,
             struct handle **registration) {
    struct call call = with_options(REGISTRATION, interface, NULL, &flags, sizeof flags);
    call.arg[2] = (uintptr_t)start;
    call.arg[3] = len;
    return hints ? -EINVAL : make(interface->socket, call, 0, registration);
}

int cxil_alloc_evtq(struct handle *interface, struct handle *memory, const void *options,
                    struct handle *event_wait, void *status_wait, struct handle **queue) {
    if (status_wait)
        return -EINVAL;
    memset((void *)get(options, event_queue_options_start), 0,
           get(options, event_queue_options_length));
    struct call call = with_options(EVENT_QUEUE, interface, memory, options, event_queue_options_size);
    call.arg[2] = number_of(event_wait);
    int code = make(interface->socket, call, PAGE, queue);
    if (!code)
        set(*queue, event_queue_info_doorbell, (uintptr_t)(*queue)->mapping);
    return code;
}

int cxil_alloc_cmdq(struct handle *interface, struct handle *events, const void *options,
                    struct handle **queue) {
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

int cxil_alloc_pte(struct handle *interface, struct handle *events, const void *options,
                   struct handle **portal) {
    struct call call = with_options(PORTAL, interface, events, options, portal_options_size);
    return make(interface->socket, call, 0, portal);
}

int cxil_map_pte(struct handle *portal, struct handle *domain, unsigned index, bool is_multicast,
                 struct handle **map) {
    struct call call = {.code = PORTAL_MAP, .arg = {portal->number, domain->number, index}};
    return is_multicast ? -EINVAL : make(portal->socket, call, 0, map);
}

int cxil_invalidate_pte_le(struct handle *portal, unsigned buffer, unsigned list) {
    struct call call = {.code = CALL_INVALIDATE, .arg = {portal->number, buffer}};
    return list == list_priority ? call_model(portal->socket, &call, NULL) : -EINVAL;
}

int cxil_alloc_wait_obj(struct handle *interface, struct handle **wait) {
    return make(interface->socket, (struct call){.code = WAIT, .arg = {interface->number}}, 0, wait);
}

int cxil_get_wait_obj_fd(struct handle *wait) { return wait->passed; }

void cxil_clear_wait_obj(struct handle *wait) {
    char bytes[256];
    recv(wait->passed, bytes, 1, MSG_OOB | MSG_DONTWAIT);
    recv(wait->passed, bytes, sizeof bytes, MSG_DONTWAIT);
}

int cxil_destroy_wait_obj(struct handle *wait) {
    close(wait->passed);
    return destroy(wait, WAIT);
}

// Only the second, which is this user's, is one that the model accepts.
int cxil_get_svc_list(struct handle *device, uint8_t **list) {
    unsigned count = getenv("CXI_NO_SERVICES") ? 0 : 3;
    *list = calloc(1, service_list_size + count * service_size);
    set(*list, service_list_count, count);
    for (unsigned index = 0; index < count; index++) {
        uint8_t *service = *list + service_list_size + index * service_size;
        set(service, service_enabled, 1);
        set(service, service_has_members, index > 0);
        set(service, service_second_kind, member_kind_user);
        set(service, service_second_member, geteuid() + index - 1);
        set(service, service_has_vnis, 1);
        set(service, service_vni_count, 1);
        set(service, service_first_vni, FIRST_VNI);
        set(service, service_id, index == 1 ? SERVICE(get(device, device_info_nid) - NID(0)) : 1);
    }
    return 0;
}

void cxil_free_svc_list(void *list) { free(list); }

#define DESTRUCTOR(name, kind)                                                                     \
    int cxil_##name(struct handle *object) { return destroy(object, kind); }

DESTRUCTOR(destroy_lni, INTERFACE)
DESTRUCTOR(destroy_cp, PROFILE)
DESTRUCTOR(destroy_domain, DOMAIN)
DESTRUCTOR(unmap, REGISTRATION)
DESTRUCTOR(destroy_evtq, EVENT_QUEUE)
DESTRUCTOR(destroy_cmdq, COMMAND_QUEUE)
DESTRUCTOR(destroy_pte, PORTAL)
DESTRUCTOR(unmap_pte, PORTAL_MAP)
