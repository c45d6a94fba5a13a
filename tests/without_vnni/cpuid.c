/* Answers the CPUID instructions that run.py replaced with breakpoints, as this CPU would if it ended at AVX2. */

#define _GNU_SOURCE
#include <cpuid.h>
#include <signal.h>
#include <ucontext.h>

enum { EXTENDED_FEATURES = 7 };

static const unsigned AVX512 = bit_AVX512F | bit_AVX512DQ | bit_AVX512IFMA | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL;

static void answer(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], eax, ebx, ecx, edx;
    __cpuid_count(leaf, subleaf, eax, ebx, ecx, edx);
    if (leaf == EXTENDED_FEATURES) {
        eax = 0; /* AVX-VNNI, in subleaf 1 */
        ebx = subleaf == 0 ? ebx & ~AVX512 : 0;
        ecx = 0; /* AVX512-VNNI */
        edx = 0; /* AMX, and AVX-VNNI-INT8 in subleaf 1 */
    }
    registers[REG_RAX] = eax;
    registers[REG_RBX] = ebx;
    registers[REG_RCX] = ecx;
    registers[REG_RDX] = edx;
}

__attribute__((constructor)) static void install(void) {
    struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
    sigaction(SIGTRAP, &action, 0);
}
