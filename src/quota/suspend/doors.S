// The stubs of gate.cc, which must pass on arguments that they know nothing of.
//
// A stub puts the address of its own record in a scratch register, and jumps to code that all share.
// A door has to get control back, so it copies the arguments that are on the stack: 11 words, where
// the driver's longest list takes 10. No function of the driver's is variadic, or takes more than
// two floating-point values.

#include "quota/suspend/doors.h"

  .text
#if defined(__x86_64__)

.macro stub record, next
  endbr64
  lea \record(%rip), %r11
  jmp \next
.endm

// Calls %rax with the record, and leaves the arguments as they were. The result is where to go.
consult:
  .cfi_startproc
  .irp register, rdi, rsi, rdx, rcx, r8, r9
  push %\register
  .cfi_adjust_cfa_offset 8
  .endr
  sub $16, %rsp
  .cfi_adjust_cfa_offset 16
  movq %xmm0, (%rsp)
  movq %xmm1, 8(%rsp)
  mov %r11, %rdi
  call *%rax
  movq (%rsp), %xmm0
  movq 8(%rsp), %xmm1
  add $16, %rsp
  .cfi_adjust_cfa_offset -16
  .irp register, r9, r8, rcx, rdx, rsi, rdi
  pop %\register
  .cfi_adjust_cfa_offset -8
  .endr
  ret
  .cfi_endproc

through_gate:
  .cfi_startproc
  mov $1, %eax
  lock xadd %eax, gpuslice_gate_count(%rip)
  or GPUSLICE_DOOR_ATTENTION(%r11), %eax
  mov (%r11), %rax
  jns 1f
  lea gpuslice_gate_attend(%rip), %rax
  call consult
1:
  .rept 11
  pushq 88(%rsp)
  .cfi_adjust_cfa_offset 8
  .endr
  call *%rax
  add $88, %rsp
  .cfi_adjust_cfa_offset -88
  lock decl gpuslice_gate_count(%rip)
  ret
  .cfi_endproc

forward:
  .cfi_startproc
  mov (%r11), %rax
  test %rax, %rax
  jnz 1f
  lea gpuslice_gate_bind(%rip), %rax
  call consult
1:
  jmp *%rax
  .cfi_endproc

#elif defined(__aarch64__)

.macro stub record, next
  hint 34  // bti c
  adrp x16, \record
  add x16, x16, :lo12:\record
  b \next
.endm

// Leaves the new count in w9.
.macro count_by instruction
  adrp x10, gpuslice_gate_count
  add x10, x10, :lo12:gpuslice_gate_count
9:
  ldaxr w9, [x10]
  \instruction w9, w9, 1
  stlxr w11, w9, [x10]
  cbnz w11, 9b
.endm

// Calls `function` with the record, and leaves the arguments as they were. x17 is where to go.
.macro consult function
  stp x29, x30, [sp, -96]!
  .cfi_adjust_cfa_offset 96
  .cfi_rel_offset x29, 0
  .cfi_rel_offset x30, 8
  stp x0, x1, [sp, 16]
  stp x2, x3, [sp, 32]
  stp x4, x5, [sp, 48]
  stp x6, x7, [sp, 64]
  stp d0, d1, [sp, 80]
  mov x0, x16
  bl \function
  mov x17, x0
  ldp x0, x1, [sp, 16]
  ldp x2, x3, [sp, 32]
  ldp x4, x5, [sp, 48]
  ldp x6, x7, [sp, 64]
  ldp d0, d1, [sp, 80]
  ldp x29, x30, [sp], 96
  .cfi_adjust_cfa_offset -96
  .cfi_restore x29
  .cfi_restore x30
.endm

through_gate:
  .cfi_startproc
  count_by add
  ldr w10, [x16, GPUSLICE_DOOR_ATTENTION]
  ldr x17, [x16]
  orr w9, w9, w10
  tbz w9, 31, 1f
  consult gpuslice_gate_attend
1:
  sub sp, sp, 112
  .cfi_adjust_cfa_offset 112
  stp x29, x30, [sp, 96]
  .cfi_rel_offset x29, 96
  .cfi_rel_offset x30, 104
  .irp offset, 0, 16, 32, 48, 64, 80
  ldp x9, x10, [sp, 112 + \offset]
  stp x9, x10, [sp, \offset]
  .endr
  blr x17
  count_by sub
  ldp x29, x30, [sp, 96]
  add sp, sp, 112
  .cfi_adjust_cfa_offset -112
  .cfi_restore x29
  .cfi_restore x30
  ret
  .cfi_endproc

forward:
  .cfi_startproc
  ldar x17, [x16]
  cbnz x17, 1f
  consult gpuslice_gate_bind
1:
  br x17
  .cfi_endproc

#else
#error "gpuslice supports x86-64 and AArch64"
#endif

  .balign GPUSLICE_STUB_SIZE
  .globl gpuslice_door_stubs
  .hidden gpuslice_door_stubs
gpuslice_door_stubs:
  .cfi_startproc
  .set .Loffset, 0
  .rept GPUSLICE_DOOR_COUNT
  stub gpuslice_doors+.Loffset, through_gate
  .balign GPUSLICE_STUB_SIZE
  .set .Loffset, .Loffset + GPUSLICE_DOOR_SIZE
  .endr
  .cfi_endproc

.macro forwarder name
  .globl \name
  .type \name, %function
\name:
  stub gpuslice_forwarded_to+.Loffset, forward
  .size \name, . - \name
  .balign GPUSLICE_STUB_SIZE
  .set .Loffset, .Loffset + 8
.endm

  .globl gpuslice_forwarder_stubs
  .hidden gpuslice_forwarder_stubs
gpuslice_forwarder_stubs:
  .cfi_startproc
  .set .Loffset, 0
#define X(name) forwarder name;
#include "quota/suspend/forwarded.inc"
  .cfi_endproc

  .section .note.GNU-stack, "", %progbits
