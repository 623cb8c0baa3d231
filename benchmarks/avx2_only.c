/* Hides AVX-512, VNNI and AMX from a command and its children, so that every library picks its AVX2 kernels.
 *
 *     cc -O2 -shared -fPIC benchmarks/avx2_only.c -o avx2_only.so
 *     LD_PRELOAD=$PWD/avx2_only.so python benchmarks/peers.py DATA
 *
 * It needs Linux and the flag cpuid_fault in /proc/cpuinfo. Give the command a PIPELINE_CACHE of its own.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#define CPUID_OPCODE 0xa20f

static void answer_cpuid(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || *(unsigned short *)registers[REG_RIP] != CPUID_OPCODE) {
        signal(number, SIG_DFL);
        return;
    }
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
    /* Leaf 7 lists all of these extensions. */
    if (leaf == 7 && subleaf == 0) b &= ~0xdc230000u, c &= ~0x5842u, d &= ~0x03c0010cu;
    if (leaf == 7 && subleaf == 1) a &= ~0x30u, d = 0;
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

/* Python's faulthandler would take SIGSEGV over. */
int sigaction(int number, const struct sigaction *action, struct sigaction *former) {
    static typeof(sigaction) *real;
    real = real ? real : dlsym(RTLD_NEXT, "sigaction");
    return real(number, number == SIGSEGV && action && action->sa_sigaction != answer_cpuid ? NULL : action, former);
}

__attribute__((constructor)) static void trap_cpuid(void) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer_cpuid, .sa_flags = SA_SIGINFO}, NULL);
    if (syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0)) {
        perror("This machine cannot trap CPUID");
        _exit(2);
    }
}

/* Python reads the flags from this file. */
int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int file = syscall(SYS_openat, AT_FDCWD, path, flags, va_arg(rest, int));
    va_end(rest);
    if (file < 0 || strcmp(path, "/proc/cpuinfo")) return file;
    FILE *lines = fdopen(file, "r");
    int copy = memfd_create("cpuinfo", MFD_CLOEXEC);
    const char *hidden[] = {"avx512", "avx_vnni", "amx_"};
    for (char line[8192]; fgets(line, sizeof line, lines); dprintf(copy, "%s", line))
        for (int n = 0; n < 3; n++)
            for (char *flag; (flag = strstr(line, hidden[n]));) memset(flag, ' ', strcspn(flag, " \n"));
    fclose(lines);
    lseek(copy, 0, SEEK_SET);
    return copy;
}
