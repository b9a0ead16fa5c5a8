#include "server.h"

#include <err.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_FILES 256
#define MAX_COUNTERS 64
#define MAX_REPORTS 10
// The NICs nap between steps, since their users spin and there may be only two cores.
#define SHORTEST_NAP_NS 10000
#define LONGEST_NAP_NS 500000

uint64_t unwritten;

static long violations;
static struct {
    const char *name;
    long total;
} counters[MAX_COUNTERS];

// The listening sockets, and then the open files.
static struct pollfd watched[UNITS + MAX_FILES];
static struct file *files[UNITS + MAX_FILES];
static int watching;

void violation(const char *format, ...) {
    if (violations++ >= MAX_REPORTS)
        return;
    va_list arguments;
    va_start(arguments, format);
    fputs("model: VIOLATION: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    va_end(arguments);
}

void count(const char *name) {
    int index = 0;
    while (counters[index].name && strcmp(counters[index].name, name))
        index++;
    counters[index].name = name;
    counters[index].total++;
}

bool one_in(long period) { return period && random() % period == 0; }

void *shared_memory(size_t len, int *fd) {
    *fd = memfd_create("model", MFD_CLOEXEC);
    if (*fd < 0 || ftruncate(*fd, len))
        err(1, "making shared memory");
    void *memory = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, *fd, 0);
    if (memory == MAP_FAILED)
        err(1, "mapping shared memory");
    return memory;
}

static void apply(const char *argument) {
    for (const struct setting *setting = device_settings; setting->name; setting++) {
        size_t len = strlen(setting->name);
        if (!strncmp(argument, setting->name, len) && argument[len] == '=') {
            *setting->value = strtol(argument + len + 1, NULL, 0);
            return;
        }
    }
    errx(2, "unknown setting '%s'", argument);
}

static void listen_on(int unit) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s%d", device_path, unit);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (bind(fd, (struct sockaddr *)&address, sizeof address) || listen(fd, MAX_FILES))
        err(1, "creating %s", address.sun_path);
    watched[watching++] = (struct pollfd){.fd = fd, .events = POLLIN};
}

static void accept_on(int unit) {
    struct ucred user;
    socklen_t len = sizeof user;
    int fd = accept4(watched[unit].fd, NULL, NULL, SOCK_CLOEXEC);
    if (watching == UNITS + MAX_FILES || getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &user, &len))
        errx(1, "too many open device files");
    files[watching] = device_open(unit, fd, user.pid);
    watched[watching++] = (struct pollfd){.fd = fd, .events = POLLIN};
}

static void serve(int index) {
    struct call call;
    bool open = call_receive(watched[index].fd, &call, NULL);
    // Hardware would long since have acted on what the user did before this system call.
    device_step();
    if (open) {
        device_call(files[index], &call);
        return;
    }
    device_close(files[index]);
    close(watched[index].fd);
    watched[index] = watched[--watching];
    files[index] = files[watching];
}

static pid_t start(char **command) {
    pid_t child = fork();
    if (child < 0)
        err(1, "fork");
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        execvp(command[0], command);
        err(127, "%s", command[0]);
    }
    return child;
}

int main(int argc, char **argv) {
    int first = 1;
    for (; first < argc && strcmp(argv[first], "--"); first++)
        apply(argv[first]);
    if (++first >= argc)
        errx(2, "usage: [SETTING=NUMBER...] -- COMMAND...");
    if (getrandom(&unwritten, sizeof unwritten, 0) < 0)
        err(1, "getrandom");
    for (int unit = 0; unit < UNITS; unit++)
        listen_on(unit);
    pid_t child = start(argv + first);
    prctl(PR_SET_TIMERSLACK, 1);

    int status;
    struct timespec nap = {0};
    while (waitpid(child, &status, WNOHANG) == 0) {
        if (device_step())
            nap.tv_nsec = SHORTEST_NAP_NS;
        else if (nap.tv_nsec < LONGEST_NAP_NS)
            nap.tv_nsec += SHORTEST_NAP_NS / 4;
        if (ppoll(watched, watching, &nap, NULL) <= 0)
            continue;
        nap.tv_nsec = SHORTEST_NAP_NS;
        for (int index = watching - 1; index >= 0; index--)
            if (watched[index].revents)
                (index < UNITS ? accept_on : serve)(index);
    }
    for (int index = 0; counters[index].name; index++)
        fprintf(stderr, "model: %s %ld\n", counters[index].name, counters[index].total);
    if (WIFSIGNALED(status))
        errx(1, "%s: %s", argv[first], strsignal(WTERMSIG(status)));
    return violations ? 1 : WEXITSTATUS(status);
}
