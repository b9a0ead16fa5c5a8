// Command queues: the doorbell, the low-latency windows, and the initiator's side of a transfer.
#include <stdlib.h>
#include <string.h>

#include "nic.h"

#define SHORTEST 32
#define LONGEST 256
// How often the read pointer is written back while the queue is not empty.
#define WRITE_BACK (256 * SLOT)

// Reports a bit that belongs to none of the entry's pinned fields.
static void refuse_unknown_bits(const char *entry, const uint8_t *command, size_t len) {
    static const struct {
        const char *entry;
        struct field field;
    } fields[] = {
#define PIN_ENTRY(...)
#define PIN_FIELD(entry, name, bit, width, read) {#entry, {bit, width}},
#define PIN_VALUE(...)
#define PIN_REGISTER(...)
#define PIN_CONSTANT(...)
#include "pinned.h"
    };
    uint8_t rest[SLOT] = {0};
    memcpy(rest, command, len);
    for (size_t index = 0; index < sizeof fields / sizeof *fields; index++)
        if (!strcmp(fields[index].entry, entry))
            set(rest, fields[index].field, 0);
    for (size_t at = 0; at < len; at++)
        if (rest[at])
            return violation("byte %zu of a %s asks for what is not modelled", at, entry);
}
#define CHECK_BITS(entry, command) refuse_unknown_bits(#entry, command, entry##_size)

static void finish(const struct request *request, uint64_t queue, uint64_t user, unsigned code) {
    struct object *events = object_of(request->queue->file, queue, EVENT_QUEUE);
    uint8_t event[event_size] = {0};
    if (!events)
        return violation("a command names an event queue that is not its own");
    set(event, event_user, user);
    set(event, event_length, code == code_ok ? request->len : 0);
    unsigned type = request->opcode == opcode_get ? event_type_reply : event_type_acknowledgement;
    event_post(events, event, sizeof event, type, code);
    if (settings.stutter && code == code_entry_not_found && request->len) {
        count("stuttered");
        event_post(events, event, sizeof event, type, code);
    }
}

static void send_inline(struct object *queue, uint8_t *command, size_t len) {
    const uint8_t *state = queue->commands.state;
    uint64_t used = get(command, message_length);
    CHECK_BITS(message, command);
    if (!queue->commands.has_state || !get(state, inline_state_no_send_event))
        return violation("an inline message has no state, or wants a send event");
    if (len < SLOT || used <= message_size || used > len || used - message_size > MAX_INLINE)
        return violation("an inline message of %lu bytes is in a command of %zu", used, len);
    struct request request = {
        .queue = queue,
        .opcode = opcode_put,
        .nid = get(command, message_nid),
        .endpoint = get(command, message_endpoint),
        .index = get(state, inline_state_portal),
        .initiator = get(state, inline_state_initiator),
        .match_bits = get(command, message_match_bits),
        .note = get(command, message_note),
        .len = used - message_size,
        .bytes = command + message_size,
        .is_inline = true,
    };
    count(len == SLOT ? "inline_64" : len == LONGEST ? "inline_256" : "inline_128");
    unsigned code = portal_serve(&request);
    finish(&request, get(state, inline_state_event_queue), get(command, message_user), code);
}

static void send_by_dma(struct object *queue, const uint8_t *command) {
    struct request request = {
        .queue = queue,
        .opcode = get(command, transfer_opcode),
        .nid = get(command, transfer_nid),
        .endpoint = get(command, transfer_endpoint),
        .index = get(command, transfer_portal),
        .initiator = get(command, transfer_initiator),
        .match_bits = get(command, transfer_match_bits),
        .note = get(command, transfer_note),
        .remote_offset = get(command, transfer_remote_offset),
        .len = get(command, transfer_length),
    };
    bool is_get = request.opcode == opcode_get;
    uint64_t address =
        translate(queue->file, get(command, transfer_address_context),
                  get(command, transfer_address), request.len, is_get ? map_flag_write : map_flag_read);
    CHECK_BITS(transfer, command);
    if ((request.len && !address) || !get(command, transfer_no_send_event))
        return violation("a transfer lies outside registered memory, or wants a send event");
    count("dma_commands");
    request.bytes = malloc(request.len + 1);
    if (is_get || dma(queue->file, false, address, request.bytes, request.len)) {
        unsigned code = portal_serve(&request);
        if (is_get && code == code_ok)
            dma(queue->file, true, address, request.bytes, request.len);
        finish(&request, get(command, transfer_event_queue), get(command, transfer_user), code);
    }
    free(request.bytes);
}

static void execute(struct object *queue, uint8_t *command, size_t len) {
    if (execute_more && execute_more(queue, command, len))
        return;
    unsigned kind = get(command, transfer_kind), opcode = get(command, transfer_opcode);
    bool is_inline = queue->commands.transmits && kind == command_type_inline;
    bool is_dma = queue->commands.transmits && kind == command_type_dma && len == SLOT;
    bool is_target = !queue->commands.transmits && kind == command_type_target && len == SLOT;
    if (is_inline && !memcmp(command, (uint8_t[8]){0}, 8)) {
        count("no_ops");
    } else if (is_inline && opcode == opcode_inline_state && len == inline_state_size &&
               get(command, inline_state_length) == len) {
        CHECK_BITS(inline_state, command);
        memcpy(queue->commands.state, command, len);
        queue->commands.has_state = true;
    } else if (is_inline && opcode == opcode_small_message) {
        send_inline(queue, command, len);
    } else if (is_dma && (opcode == opcode_put || opcode == opcode_get)) {
        send_by_dma(queue, command);
    } else if (is_target && opcode == target_opcode_set_state) {
        CHECK_BITS(state_change, command);
        portal_command(queue, command);
    } else if (is_target && (opcode == target_opcode_append || opcode == target_opcode_unlink)) {
        CHECK_BITS(list_change, command);
        portal_command(queue, command);
    } else {
        violation("a command starts with %#x", command[0]);
    }
}

static void read_doorbell(struct object *queue) {
    uint64_t *doorbell = (uint64_t *)(queue->mapping + launch_write_pointer_offset);
    if (__atomic_load_n(doorbell, __ATOMIC_ACQUIRE) == unwritten)
        return;
    uint64_t slot = __atomic_exchange_n(doorbell, unwritten, __ATOMIC_ACQ_REL);
    if (slot < FIRST_COMMAND_SLOT || slot >= queue->commands.len / SLOT)
        return violation("a doorbell holds %#lx", slot);
    queue->commands.announced = slot * SLOT;
}

static uint64_t after(const struct object *queue, uint64_t at, size_t len) {
    return at + len == queue->commands.len ? FIRST_COMMAND_SLOT * SLOT : at + len;
}

// Takes a window's copy of the next `len` bytes of the queue, or of those after a slot of padding. A
// copy that differs is never taken, so the queue stops.
static bool take_window(struct object *queue, size_t window, size_t len) {
    uint64_t read = after(queue, queue->commands.read, window == WINDOW_PADDED ? SLOT : 0);
    volatile uint64_t *copy = (uint64_t *)(queue->mapping + window + read % (WINDOW_SLOTS * SLOT));
    volatile uint64_t *original = (uint64_t *)(queue->mapping + PAGE + read);
    if (read % len)
        return false;
    for (size_t word = 0; word < len / 8; word++)
        if (copy[word] == unwritten || copy[word] != original[word])
            return false;
    for (size_t word = 0; word < len / 8; word++)
        copy[word] = unwritten;
    count(len == SLOT ? "window_64" : window == WINDOW_PADDED ? "window_padded" : "window_128");
    if (queue->commands.read == queue->commands.announced)
        queue->commands.announced = after(queue, read, len);
    return true;
}

static bool run(struct object *queue) {
    char *slots = queue->mapping + PAGE;
    uint64_t *read = &queue->commands.read;
    bool moved = false;
    read_doorbell(queue);
    for (;; moved = true) {
        if (!take_window(queue, WINDOW_64, SLOT) && !take_window(queue, WINDOW_128, 2 * SLOT))
            take_window(queue, WINDOW_PADDED, 2 * SLOT);
        if (*read == queue->commands.announced)
            return moved;
        _Alignas(8) uint8_t command[LONGEST];
        size_t len = SHORTEST << get(slots + *read, transfer_size_code);
        if (*read % len || queue->commands.announced - *read < len) {
            violation("a command is not aligned to its length, or was announced in part");
            *read = queue->commands.announced;
            return moved;
        }
        memcpy(command, slots + *read, len);
        if ((*read += len) == queue->commands.len) {
            *read = FIRST_COMMAND_SLOT * SLOT;
            count("command_queue_laps");
        }
        if (*read == queue->commands.announced || *read % WRITE_BACK == 0) {
            uint64_t status = 0;
            set(&status, command_status_word_slot, *read / SLOT);
            *(volatile uint64_t *)(slots + command_status_word_offset) = status;
        }
        execute(queue, command, len);
    }
}

bool device_step(void) {
    bool moved = false;
    EACH(queue, EVENT_QUEUE) moved |= event_finish(queue);
    EACH(queue, COMMAND_QUEUE) moved |= run(queue);
    return moved;
}
