#include "textflag.h"

// FOLD moves the bytes in a register 128 bytes on, and adds those that are there.
#define FOLD(at, Y) \
	VPCLMULQDQ $0x00, Y0, Y, Y5; \
	VPCLMULQDQ $0x11, Y0, Y, Y; \
	VPXOR      at(SI), Y5, Y5; \
	VPXOR      Y5, Y, Y

// func fold(register uint32, data []byte, factors *[2]uint64, residue *[2 * foldSize]byte)
TEXT ·fold(SB), NOSPLIT, $0-48
	MOVL           register+0(FP), AX
	MOVQ           data_base+8(FP), SI
	MOVQ           data_len+16(FP), CX
	MOVQ           factors+32(FP), BX
	MOVQ           residue+40(FP), DI
	VBROADCASTI128 (BX), Y0
	VMOVD          AX, X1
	VPXOR          (SI), Y1, Y1
	VMOVDQU        32(SI), Y2
	VMOVDQU        64(SI), Y3
	VMOVDQU        96(SI), Y4
	SUBQ           $128, CX

next:
	ADDQ $128, SI
	FOLD(0, Y1)
	FOLD(32, Y2)
	FOLD(64, Y3)
	FOLD(96, Y4)
	SUBQ $128, CX
	JG   next

	VMOVDQU Y1, (DI)
	VMOVDQU Y2, 32(DI)
	VMOVDQU Y3, 64(DI)
	VMOVDQU Y4, 96(DI)
	VZEROUPPER
	RET

// func hasVPCLMULQDQ() bool
TEXT ·hasVPCLMULQDQ(SB), NOSPLIT, $0-1
	MOVL  $7, AX
	XORL  CX, CX
	CPUID
	BTL   $10, CX
	SETCS ret+0(FP)
	RET
