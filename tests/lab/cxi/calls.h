// What the stand-in libcxi and the model share: the pinned layouts by name, and their calls.
#pragma once

#include "bits.h"

#define PIN_ENTRY(entry, type, size) enum { entry##_size = size };
#define PIN_FIELD(entry, name, bit, width, read)                                                   \
    __attribute__((unused)) static const struct field entry##_##name = {bit, width};
#define PIN_VALUE(enumeration, name, number, constant) enum { enumeration##_##name = number };
#define PIN_REGISTER(block, name, offset, at) enum { block##_##name##_offset = offset };
#define PIN_CONSTANT(name, number, constant) enum { name = number };
#include "pinned.h"
#undef PIN_ENTRY
#undef PIN_FIELD
#undef PIN_VALUE
#undef PIN_REGISTER
#undef PIN_CONSTANT

#define DEVICE_PATH "/dev/cxi"
#define PAGE 4096

// A call whose code is a kind makes such an object. Its first two arguments are the numbers of the
// objects that it depends on, or 0. The reply's first is its number, and the data its public part.
enum kind {
    DEVICE,
    INTERFACE,     // Then: the service.
    PROFILE,       // Then: the VNI, and the traffic class.
    DOMAIN,        // Then: the VNI, and the PID.
    REGISTRATION,  // Then: the address, and the length. The data is the flags.
    EVENT_QUEUE,   // Then: the wait object. The data is the options. The reply passes its register.
    COMMAND_QUEUE, // The data is the options. The reply passes its launch page, then its slots.
    PORTAL,        // The data is the options.
    PORTAL_MAP,    // Then: the index in the domain.
    WAIT,          // The reply passes a socket, on which an interrupt is urgent data.
    CALL_DESTROY,  // The object, and its kind.
    CALL_INVALIDATE, // The portal, and a buffer.
};
