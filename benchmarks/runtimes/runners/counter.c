// A qemu plugin that counts the guest's instructions between one getpgid system call and the next.
// It is written for version 1 of the plugin interface, as in qemu 7.2, for which Debian has no header.
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

struct block;
extern size_t qemu_plugin_tb_n_insns(const struct block *);
extern void qemu_plugin_register_vcpu_tb_exec_inline(struct block *, int, void *, uint64_t);
extern void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t, void (*)(uint64_t, struct block *));
extern void qemu_plugin_register_vcpu_syscall_ret_cb(uint64_t, void (*)(uint64_t, unsigned, int64_t, int64_t));

#define INLINE_ADD 0
#define AARCH64_GETPGID 155

const int qemu_plugin_version = 1;
static uint64_t executed;

static void on_block(uint64_t self, struct block *block) {
    qemu_plugin_register_vcpu_tb_exec_inline(block, INLINE_ADD, &executed, qemu_plugin_tb_n_insns(block));
}

static void on_system_call(uint64_t self, unsigned core, int64_t call, int64_t returned) {
    static bool counting;
    if (call != AARCH64_GETPGID) return;
    if (counting) fprintf(stderr, "counted %llu\n", (unsigned long long)executed);
    counting = !counting;
    executed = 0;
}

int qemu_plugin_install(uint64_t self, const void *emulator, int count, char **options) {
    qemu_plugin_register_vcpu_tb_trans_cb(self, on_block);
    qemu_plugin_register_vcpu_syscall_ret_cb(self, on_system_call);
    return 0;
}
