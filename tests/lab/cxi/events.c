// Event queues. Some events are written in two steps or out of order, as the NIC is free to.
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>

#include "nic.h"

#define SOMETIMES 8

#define NO_INTERRUPT (1ull << event_state_word_no_interrupt.bit)

// An interrupt masks the next, until the register is written again.
static void finish_last_byte(struct object *queue) {
    if (!queue->events.unfinished_at)
        return;
    dma(queue->file, true, queue->events.unfinished_at, &queue->events.unfinished, 1);
    queue->events.unfinished_at = 0;
    if (queue->events.wait &&
        !(atomic_fetch_or((_Atomic uint64_t *)queue->mapping, NO_INTERRUPT) & NO_INTERRUPT)) {
        count("interrupts");
        send(queue->events.wait->interrupts, "", 1, MSG_OOB | MSG_DONTWAIT | MSG_NOSIGNAL);
    }
}

void event_drop(struct object *queue) {
    uint8_t status[event_status_word_size] = {0};
    count("events_dropped");
    set(status, event_status_word_dropped, 1);
    dma(queue->file, true, queue->events.address + event_status_word_offset, status, sizeof status);
}

static void append(struct object *queue, uint8_t *event, size_t len, unsigned type, unsigned code) {
    static const uint8_t zeros[target_event_size];
    uint8_t before[target_event_size];
    uint64_t address = queue->events.address + queue->events.write;
    set(event, event_size_code, __builtin_ctz(len / 8));
    set(event, event_kind, type);
    set(event + len - event_size, event_code, code);
    finish_last_byte(queue);
    if (!dma(queue->file, false, address, before, len))
        return;
    if (memcmp(before, zeros, len))
        violation("an event was released without being zeroed");
    dma(queue->file, true, address, event, len - 1);
    queue->events.unfinished_at = address + len - 1;
    queue->events.unfinished = event[len - 1];
    if (!one_in(SOMETIMES))
        finish_last_byte(queue);
    queue->events.write += len;
    if (queue->events.write == queue->events.len) {
        queue->events.write = FIRST_EVENT_BYTE;
        count("event_queue_laps");
    }
}

static void post(struct object *queue, uint8_t *event, size_t len, unsigned type, unsigned code) {
    uint64_t state = *(volatile uint64_t *)queue->mapping;
    uint64_t read = get(&state, event_state_word_slot) * SLOT;
    uint64_t lap = queue->events.len - FIRST_EVENT_BYTE;
    if (read < FIRST_EVENT_BYTE || read >= queue->events.len || (state & ~NO_INTERRUPT) != read / SLOT)
        violation("an event queue's register holds %#lx", state);
    if ((queue->events.write + lap - read) % lap + SPARE_EVENT_SLOTS * SLOT >= lap)
        return event_drop(queue);
    for (int pads = -queue->events.write % len / event_size; pads > 0; pads--)
        append(queue, (uint8_t[event_size]){0}, event_size, PADDING_EVENT, code_ok);
    append(queue, event, len, type, code);
}

static void post_held(struct object *queue) {
    if (queue->events.holds)
        post(queue, queue->events.held, target_event_size, event_type_put, code_ok);
    queue->events.holds = false;
}

void event_post(struct object *queue, uint8_t *event, size_t len, unsigned type, unsigned code) {
    post(queue, event, len, type, code);
    if (queue->events.holds && type == event_type_put)
        count("overtaken");
    post_held(queue);
}

void event_post_late(struct object *queue, const uint8_t *event) {
    uint8_t copy[target_event_size];
    memcpy(copy, event, sizeof copy);
    if (queue->events.holds || !one_in(SOMETIMES))
        return event_post(queue, copy, sizeof copy, event_type_put, code_ok);
    memcpy(queue->events.held, event, sizeof copy);
    queue->events.holds = true;
}

bool event_finish(struct object *queue) {
    bool had_any = queue->events.holds || queue->events.unfinished_at;
    post_held(queue);
    finish_last_byte(queue);
    return had_any;
}
