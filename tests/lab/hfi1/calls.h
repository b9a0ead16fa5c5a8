// The system calls that the shim passes to the model.
#pragma once

#define DEVICE_PATH "/dev/hfi1_"

enum {
    CALL_IOCTL, // arg: the request. data: its argument, both ways.
    CALL_MMAP,  // arg: offset, length, protection, flags. The reply passes the memory.
    CALL_POLL,  // The reply's first arg says whether the file is readable.
};
