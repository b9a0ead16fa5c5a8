// A model of the Cassini NIC and its driver, written from HPE's headers and from how libfabric uses
// them. No vendor's NIC or simulator has confirmed its behaviour.
//
// It is strict: whatever it does not model, it reports as a violation.
#pragma once

#include "../model/server.h"
#include "calls.h"

// The fabric, as cxi/lib.sh describes it.
#define NID(unit) (0x8a345u + (unit))
#define SERVICE(unit) (7u + (unit))
#define FIRST_VNI 4034
#define VNIS 2
#define PID_BITS 9
#define MIN_FREE_SHIFT 2
#define PROFILE_ID 5
#define ADDRESS_CONTEXT 3

// An object's number is also that of its queue or portal, which has 11 bits.
#define OBJECTS 2048

struct settings {
    long retry_handler, list_entries, portals;
    // One message in so many is turned away, as if no buffer had room.
    long refuse;
    // Whether each refusal is reported twice, as no sound NIC would.
    long stutter;
    // One receive buffer in so many finds no list entry when it is appended again.
    long decline;
    // After so many messages, the target's event is lost, or the fabric stops delivering.
    long overflow_after, cut_after;
};
extern struct settings settings;

struct file {
    int unit, socket;
    pid_t process;
};

// A buffer on a portal's list.
struct buffer {
    struct buffer *next;
    uint8_t command[list_change_size];
    uint64_t used;
};

struct object {
    struct file *file; // Null if the number is free.
    enum kind kind;
    struct object *needs[2];
    int users;
    char *mapping;
    size_t mapped;
    int memory;
    union {
        struct {
            unsigned vni, pid;
        } network;
        struct {
            uint64_t io_address, address, len;
            uint32_t flags;
        } registration;
        struct {
            uint64_t address, len, reserved, write;
            struct object *wait;
            // The last byte of an event, when that has been held back.
            uint64_t unfinished_at;
            uint8_t unfinished;
            // A long message's event, when a later one is to overtake it.
            bool holds;
            uint8_t held[target_event_size];
        } events;
        struct {
            bool transmits, has_state;
            // In bytes.
            uint64_t len, read, announced;
            struct object *profile;
            uint8_t state[inline_state_size];
        } commands;
        struct {
            bool enabled;
            struct buffer *list;
        } portal;
        unsigned index;
        int interrupts;
    };
};
extern struct object objects[OBJECTS];
// One past the highest number that has been used.
extern unsigned objects_end;

#define EACH(name, wanted)                                                                         \
    for (struct object *name = objects; name < objects + objects_end; name++)                      \
        if (name->file && name->kind == (wanted))

// The object with this number, if it is of that kind and belongs to the file.
struct object *object_of(const struct file *file, uint64_t number, enum kind kind);

// The address behind an I/O address, or 0 if no registration of the file allows the access.
uint64_t translate(const struct file *file, uint64_t context, uint64_t io_address, uint64_t len,
                   uint32_t access);
// Copies to or from a process. False if that has ended.
bool dma(const struct file *file, bool writes, uint64_t address, void *bytes, size_t len);

// Appends an event of `len` bytes, whose size, type and code it fills in.
void event_post(struct object *queue, uint8_t *event, size_t len, unsigned type, unsigned code);
// As `event_post` for a put, but the next event may overtake it.
void event_post_late(struct object *queue, const uint8_t *event);
void event_drop(struct object *queue);
// Writes whatever was held back, and says whether there was any.
bool event_finish(struct object *queue);

// A message on its way to a portal.
struct request {
    const struct object *queue;
    unsigned opcode, nid, endpoint, index;
    uint64_t initiator, match_bits, note, remote_offset, len;
    void *bytes;
    bool is_inline;
};
// Returns the code for the initiator's event.
unsigned portal_serve(const struct request *request);
void portal_command(const struct object *queue, const uint8_t *command);
void portal_clear(struct object *portal);


// Only in a model that is built for HPE's tools. It may change a command, and says whether it ran it.
__attribute__((weak)) bool execute_more(struct object *queue, uint8_t *command, size_t len);
