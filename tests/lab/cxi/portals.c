// The target's side: portals, their lists of buffers, and matching.
#include <stdlib.h>
#include <string.h>

#include "nic.h"

static long linked;

static struct object *events_of(const struct object *portal) { return portal->needs[1]; }

static void unlink_at(struct buffer **link) {
    struct buffer *buffer = *link;
    *link = buffer->next;
    free(buffer);
    linked--;
}

void portal_clear(struct object *portal) {
    while (portal->portal.list)
        unlink_at(&portal->portal.list);
}

static unsigned append(struct object *portal, const uint8_t *command) {
    uint64_t len = get(command, list_change_length);
    uint32_t access = get(command, list_change_allow_put) ? map_flag_write : map_flag_read;
    if (len && !translate(portal->file, get(command, list_change_address_context),
                          get(command, list_change_start), len, access))
        violation("a buffer lies outside registered memory");
    if (get(command, list_change_match_id) != match_id_any || !get(command, list_change_no_truncate))
        violation("a buffer wants matching that is not modelled");
    struct buffer **link = &portal->portal.list;
    for (; *link; link = &(*link)->next)
        if (get((*link)->command, list_change_buffer) == get(command, list_change_buffer))
            violation("a buffer was appended while it was linked");
    bool is_again = portal->portal.enabled && get(command, list_change_manage_local);
    if (linked >= settings.list_entries || (is_again && one_in(settings.decline))) {
        count("appends_refused");
        return code_no_space;
    }
    linked++;
    *link = calloc(1, sizeof **link);
    memcpy((*link)->command, command, list_change_size);
    return code_ok;
}

static unsigned unlink_numbered(struct object *portal, uint64_t number) {
    for (struct buffer **link = &portal->portal.list; *link; link = &(*link)->next)
        if (get((*link)->command, list_change_buffer) == number) {
            unlink_at(link);
            return code_ok;
        }
    return code_entry_not_found;
}

void portal_command(const struct object *queue, const uint8_t *command) {
    struct object *portal = object_of(queue->file, get(command, list_change_portal), PORTAL);
    uint64_t opcode = get(command, list_change_opcode), number = get(command, list_change_buffer);
    uint8_t event[target_event_size] = {0};
    unsigned type, code = code_ok;
    if (!portal)
        return violation("a command names a portal that is not its own");
    if (opcode == target_opcode_set_state) {
        portal->portal.enabled = get(command, state_change_state) == portal_state_enabled;
        // The new state stands where other events have their initiator.
        set(event, target_event_initiator, get(command, state_change_state));
        type = event_type_state_change;
    } else if (get(command, list_change_list) != list_priority) {
        return violation("a command names a list that is not modelled");
    } else if (opcode == target_opcode_unlink) {
        code = unlink_numbered(portal, number);
        type = event_type_unlink;
    } else {
        code = append(portal, command);
        type = event_type_link;
        if (code == code_ok && get(command, list_change_no_link_event))
            return;
    }
    set(event, target_event_buffer, number);
    event_post(events_of(portal), event, sizeof event, type, code);
}

// Moves the bytes, unless the target's process has ended.
static unsigned transfer(struct object *portal, struct buffer **link, uint64_t offset,
                         const struct request *request) {
    static long messages;
    const uint8_t *command = (*link)->command;
    bool is_put = request->opcode == opcode_put, unlinks = false;
    uint64_t start = get(command, list_change_start) + offset;
    if (request->len) {
        uint64_t address = translate(portal->file, get(command, list_change_address_context), start,
                                     request->len, is_put ? map_flag_write : map_flag_read);
        // As a process closes, its registrations go before its portals.
        if (!address || !dma(portal->file, is_put, address, request->bytes, request->len))
            return code_portal_not_found;
    }
    if (get(command, list_change_manage_local)) {
        (*link)->used += request->len;
        uint64_t min_free = get(command, list_change_min_free) << MIN_FREE_SHIFT;
        unlinks = get(command, list_change_length) - (*link)->used < min_free;
        if (unlinks && !get(command, list_change_no_unlink_event))
            violation("a buffer wants an unlink event, which is not modelled");
    }
    if (!get(command, list_change_no_success_event) && !get(command, list_change_no_access_event)) {
        uint8_t event[target_event_size] = {0};
        set(event, target_event_note, request->note);
        set(event, target_event_initiator, request->initiator);
        set(event, target_event_unlinked, unlinks);
        set(event, target_event_buffer, get(command, list_change_buffer));
        set(event, target_event_length, request->len);
        set(event, target_event_start, start);
        if (++messages == settings.overflow_after)
            event_drop(events_of(portal));
        else if (request->is_inline)
            event_post(events_of(portal), event, sizeof event, event_type_put, code_ok);
        else
            event_post_late(events_of(portal), event);
    } else {
        count(!request->len ? "probes" : is_put ? "remote_puts" : "remote_gets");
    }
    if (unlinks) {
        count("buffers_filled");
        unlink_at(link);
    }
    return code_ok;
}

static unsigned match(struct object *portal, const struct request *request) {
    if (!portal->portal.enabled)
        return code_portal_disabled;
    for (struct buffer **link = &portal->portal.list; *link; link = &(*link)->next) {
        const uint8_t *command = (*link)->command;
        bool is_local = get(command, list_change_manage_local);
        uint64_t offset = is_local ? (*link)->used : request->remote_offset;
        struct field right = request->opcode == opcode_put ? list_change_allow_put : list_change_allow_get;
        if (get(command, list_change_match_bits) != request->match_bits || !get(command, right))
            continue;
        if (is_local && one_in(settings.refuse)) {
            count("refused");
            return code_entry_not_found;
        }
        if (offset + request->len <= get(command, list_change_length))
            return transfer(portal, link, offset, request);
        if (is_local)
            violation("a message did not fit a buffer that min_free had left linked");
    }
    if (!portal->portal.list)
        count("buffers_ran_out");
    return code_entry_not_found;
}

unsigned portal_serve(const struct request *request) {
    static long requests;
    const struct object *queue = request->queue;
    unsigned vni = queue->commands.profile->network.vni, unit = request->nid - NID(0);
    bool is_signed = false;
    EACH(domain, DOMAIN) {
        uint64_t own = (uint64_t)domain->network.pid << (32 - PID_BITS) | NID(domain->file->unit);
        is_signed |= domain->file == queue->file && request->initiator == own;
    }
    if (!is_signed || unit >= UNITS)
        violation("a message has a wrong initiator, or the NID %#x", request->nid);
    if (settings.cut_after && ++requests > settings.cut_after)
        return code_undeliverable;
    unsigned pid = request->endpoint % (1 << PID_BITS);
    unsigned index = request->endpoint >> PID_BITS << transfer_portal.width | request->index;
    EACH(map, PORTAL_MAP) {
        const struct object *domain = map->needs[1];
        if (map->file->unit == (int)unit && domain->network.vni == vni &&
            domain->network.pid == pid && map->index == index)
            return match(map->needs[0], request);
    }
    return code_portal_not_found;
}
