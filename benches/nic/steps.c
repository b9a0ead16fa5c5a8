// Counts what one turn of a ping-pong executes, by single-stepping it. x86-64 only.
//
// The two processes take turns, and each starts only when its message has arrived, so no waiting is
// counted. Unlike callgrind, this sees the vDSO as the program does.
#include <dirent.h>
#include <err.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include "steps.h"

#define WARM_UP 600
#define TURNS 201
// Only one turn in so many is counted, since a clock cannot be calibrated while single-stepping.
#define SPACING 2
// Ample for a device model to deliver a packet.
#define DELIVERY_US 1500
#define TRAP_FLAG 0x100

enum { INSTRUCTIONS, SYSTEM_CALLS, ALLOCATIONS, MEASURES };

static volatile long counts[MEASURES];
static volatile sig_atomic_t is_counting;

static void on_step(int number, siginfo_t *info, void *interrupted) {
    (void)number, (void)info;
    greg_t *registers = ((ucontext_t *)interrupted)->uc_mcontext.gregs;
    const void *next = (void *)registers[REG_RIP];
    registers[REG_EFL] = (registers[REG_EFL] & ~TRAP_FLAG) | (is_counting ? TRAP_FLAG : 0);
    counts[INSTRUCTIONS]++;
    counts[SYSTEM_CALLS] += !memcmp(next, "\x0f\x05", 2);
    counts[ALLOCATIONS] += next == malloc || next == calloc || next == realloc ||
                           next == posix_memalign || next == memalign;
}

static void count(void (*turn)(void *), void *context, long result[MEASURES]) {
    for (int measure = 0; measure < MEASURES; measure++)
        counts[measure] = 0;
    is_counting = 1;
    __asm__ volatile("int3" ::: "memory");
    turn(context);
    is_counting = 0;
    for (int measure = 0; measure < MEASURES; measure++)
        result[measure] = counts[measure];
}

// Single-stepping is so slow that a library's helper thread would take the program for absent, and
// do its work. So a child process, which this returns, holds the other threads in their sleep.
static pid_t hold_other_threads(void) {
    pid_t own = getpid();
    DIR *threads = opendir("/proc/self/task");
    pid_t holder = fork();
    if (holder) {
        closedir(threads);
        return holder;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (struct dirent *entry; (entry = readdir(threads));) {
        pid_t thread = atoi(entry->d_name);
        struct user_regs_struct registers = {0};
        if (thread == 0 || thread == own)
            continue;
        if (ptrace(PTRACE_SEIZE, thread, 0, 0))
            err(1, "ptrace");
        for (; !ptrace(PTRACE_INTERRUPT, thread, 0, 0); ptrace(PTRACE_CONT, thread, 0, 0)) {
            waitpid(thread, NULL, __WALL);
            ptrace(PTRACE_GETREGS, thread, 0, &registers);
            if (registers.orig_rax == SYS_futex)
                break;
        }
    }
    for (;;)
        pause();
}

static void nothing(void *context) { (void)context; }

static int ascending(const void *left, const void *right) {
    return *(const long *)left - *(const long *)right;
}

void steps_run(int rank, int socket, void (*turn)(void *), void *context) {
    static long samples[MEASURES][TURNS];
    long overhead[MEASURES], result[MEASURES];
    char token = 0;
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_step, .sa_flags = SA_SIGINFO}, NULL);
    void (*volatile opaque)(void *) = nothing;
    count(opaque, NULL, overhead);
    pid_t holder = hold_other_threads();
    for (int index = -WARM_UP; index < SPACING * TURNS; index++) {
        if ((rank == 1 || index > -WARM_UP) && read(socket, &token, 1) != 1)
            errx(1, "the other process has gone");
        usleep(DELIVERY_US);
        if (rank == 0 && index >= 0 && index % SPACING == 0) {
            count(turn, context, result);
            for (int measure = 0; measure < MEASURES; measure++)
                samples[measure][index / SPACING] = result[measure] - overhead[measure];
        } else {
            turn(context);
        }
        if (write(socket, &token, 1) != 1)
            errx(1, "the other process has gone");
    }
    kill(holder, SIGKILL);
    waitpid(holder, NULL, 0);
    if (rank == 1)
        return;
    for (int measure = 0; measure < MEASURES; measure++) {
        qsort(samples[measure], TURNS, sizeof(long), ascending);
        printf("%ld%c", samples[measure][TURNS / 2], measure + 1 < MEASURES ? ' ' : '\n');
    }
    fflush(stdout);
    if (read(socket, &token, 1) != 1)
        errx(1, "the other process has gone");
}
