// dlsym(handle, name): tells gpuslice_route_dlsym (lookup.cc) who asks, and goes where that says.
//
// Jump, do not call: glibc resolves RTLD_NEXT, and RTLD_DEFAULT inside a plugin, from the return
// address, which must stay the caller's. C++ can promise that only at some optimisation levels.

  .text
  .globl dlsym
  .type dlsym, %function
dlsym:
  .cfi_startproc
#if defined(__x86_64__)
  endbr64
  sub $24, %rsp
  .cfi_adjust_cfa_offset 24
  mov %rdi, (%rsp)
  mov %rsi, 8(%rsp)
  mov 24(%rsp), %rdx
  call gpuslice_route_dlsym
  mov (%rsp), %rdi
  mov 8(%rsp), %rsi
  add $24, %rsp
  .cfi_adjust_cfa_offset -24
  jmp *%rax
#elif defined(__aarch64__)
  hint 34  // bti c
  stp x29, x30, [sp, -32]!
  .cfi_adjust_cfa_offset 32
  .cfi_rel_offset x29, 0
  .cfi_rel_offset x30, 8
  stp x0, x1, [sp, 16]
  mov x2, x30
  bl gpuslice_route_dlsym
  mov x16, x0
  ldp x0, x1, [sp, 16]
  ldp x29, x30, [sp], 32
  .cfi_adjust_cfa_offset -32
  .cfi_restore x29
  .cfi_restore x30
  br x16
#else
#error "gpuslice supports x86-64 and AArch64"
#endif
  .cfi_endproc
  .size dlsym, . - dlsym

  .section .note.GNU-stack, "", %progbits
