// The frame of a device model: a process that plays the kernel driver, the NICs and the fabric
// while one command runs.
//
//     MODEL [SETTING=NUMBER...] -- COMMAND...
//
// It ends with the command's status, or with 1 if the device was misused. Being a process of its
// own, it carries on when a user is stopped or killed, and adds nothing to a user's instructions.
#pragma once

#include <stddef.h>
#include <sys/types.h>

#include "call.h"

// The NICs on the fabric.
#define UNITS 2

// What the model provides.

// A device file's path, without the unit's number.
extern const char device_path[];

struct setting {
    const char *name;
    long *value;
};
// Ends with a null name.
extern const struct setting device_settings[];

// An open device file.
struct file;
struct file *device_open(int unit, int socket, pid_t process);
// Answers `call` with `call_send`.
void device_call(struct file *file, struct call *call);
void device_close(struct file *file);
// Lets the NICs work, and says whether they had anything to do.
bool device_step(void);

// What the frame provides.

// Fills memory that a user writes without a doorbell, so that each word is seen to change.
extern uint64_t unwritten;

// Reports a misuse that hardware would punish, perhaps silently.
void violation(const char *format, ...) __attribute__((format(printf, 1, 2)));
// Counts an event. The totals are printed at the end as `model: NAME TOTAL`.
void count(const char *name);
// True about once in `period` calls, and never if that is 0. The sequence is the same in each run.
bool one_in(long period);
// Zeroed memory that a user can map through `*fd`.
void *shared_memory(size_t len, int *fd);
