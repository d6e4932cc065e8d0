#include "textflag.h"

// FOLD moves the bytes in a register on by what Y0 says, and adds those that are there.
#define FOLD(there, Y) \
	VPCLMULQDQ $0x00, Y0, Y, Y5; \
	VPCLMULQDQ $0x11, Y0, Y, Y; \
	VPXOR      there, Y5, Y5; \
	VPXOR      Y5, Y, Y

#define FOLD512(there, Z) \
	VPCLMULQDQ $0x00, Z0, Z, Z5; \
	VPCLMULQDQ $0x11, Z0, Z, Z; \
	VPTERNLOGD $0x96, there, Z5, Z

// TAKE loads four registers from SI, and stores them at DI unless that is nil.
#define TAKE(MOVE, size, A, B, C, D, taken) \
	MOVE  (SI), A; \
	MOVE  size(SI), B; \
	MOVE  (2*size)(SI), C; \
	MOVE  (3*size)(SI), D; \
	ADDQ  $(4*size), SI; \
	TESTQ DI, DI; \
	JZ    taken; \
	MOVE  A, (DI); \
	MOVE  B, size(DI); \
	MOVE  C, (2*size)(DI); \
	MOVE  D, (3*size)(DI); \
	ADDQ  $(4*size), DI; \
taken:

// func fold(register uint32, dst *byte, data []byte, factors *[2][2]uint64, residue *[3 * foldSize]byte)
TEXT ·fold(SB), NOSPLIT, $0-56
	MOVL           register+0(FP), AX
	MOVQ           dst+8(FP), DI
	MOVQ           data_base+16(FP), SI
	MOVQ           data_len+24(FP), CX
	MOVQ           factors+40(FP), BX
	MOVQ           residue+48(FP), DX
	VBROADCASTI128 (BX), Y0
	TAKE(VMOVDQU, 32, Y1, Y2, Y3, Y4, first)
	VMOVD          AX, X5
	VPXOR          Y5, Y1, Y1
	SUBQ           $128, CX

next:
	TAKE(VMOVDQU, 32, Y6, Y7, Y8, Y9, later)
	FOLD(Y6, Y1)
	FOLD(Y7, Y2)
	FOLD(Y8, Y3)
	FOLD(Y9, Y4)
	SUBQ $128, CX
	JG   next

	VMOVDQU Y1, (DX)
	VMOVDQU Y2, 32(DX)
	VMOVDQU Y3, 64(DX)
	VMOVDQU Y4, 96(DX)
	VZEROUPPER
	RET

// func fold512(register uint32, dst *byte, data []byte, factors *[2][2]uint64, residue *[3 * foldSize]byte)
TEXT ·fold512(SB), NOSPLIT, $0-56
	MOVL            register+0(FP), AX
	MOVQ            dst+8(FP), DI
	MOVQ            data_base+16(FP), SI
	MOVQ            data_len+24(FP), CX
	MOVQ            factors+40(FP), BX
	MOVQ            residue+48(FP), DX
	VBROADCASTI32X4 16(BX), Z0
	TAKE(VMOVDQU64, 64, Z1, Z2, Z3, Z4, first)
	VMOVD           AX, X5
	VPXORQ          Z5, Z1, Z1
	SUBQ            $256, CX

next:
	TAKE(VMOVDQU64, 64, Z6, Z7, Z8, Z9, later)
	FOLD512(Z6, Z1)
	FOLD512(Z7, Z2)
	FOLD512(Z8, Z3)
	FOLD512(Z9, Z4)
	SUBQ $256, CX
	JG   next

	VBROADCASTI32X4 (BX), Z0
	FOLD512(Z3, Z1)
	FOLD512(Z4, Z2)
	VMOVDQU64       Z1, (DX)
	VMOVDQU64       Z2, 64(DX)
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
