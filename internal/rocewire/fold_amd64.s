#include "go_asm.h"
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

// func fold(register uint32, dst *byte, data []byte, by *factors, residue *[3 * foldSize]byte)
TEXT ·fold(SB), NOSPLIT, $0-56
	MOVL           register+0(FP), AX
	MOVQ           dst+8(FP), DI
	MOVQ           data_base+16(FP), SI
	MOVQ           data_len+24(FP), CX
	MOVQ           by+40(FP), BX
	MOVQ           residue+48(FP), DX
	VBROADCASTI128 factors_by128(BX), Y0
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

// func fold512(head *[foldSize]byte, dst *byte, data []byte, by *factors) (register uint32)
TEXT ·fold512(SB), NOSPLIT, $0-52
	MOVQ            head+0(FP), AX
	MOVQ            dst+8(FP), DI
	MOVQ            data_base+16(FP), SI
	MOVQ            data_len+24(FP), CX
	MOVQ            by+40(FP), BX
	VBROADCASTI32X4 factors_by256(BX), Z0
	VPXOR           X1, X1, X1
	VPXOR           X2, X2, X2
	VMOVDQU64       (AX), Z3
	VMOVDQU64       64(AX), Z4

next:
	TAKE(VMOVDQU64, 64, Z6, Z7, Z8, Z9, taken)
	FOLD512(Z6, Z1)
	FOLD512(Z7, Z2)
	FOLD512(Z8, Z3)
	FOLD512(Z9, Z4)
	SUBQ $256, CX
	JG   next

	// Each step moves the first half onto the second, until X1 has all that is left.
	VBROADCASTI32X4 factors_by128(BX), Z0
	FOLD512(Z3, Z1)
	FOLD512(Z4, Z2)
	VBROADCASTI32X4 factors_by64(BX), Z0
	FOLD512(Z2, Z1)
	VBROADCASTI128  factors_by32(BX), Y0
	VEXTRACTI64X4   $1, Z1, Y2
	FOLD(Y2, Y1)
	VBROADCASTI128  factors_by16(BX), Y0
	VEXTRACTI128    $1, Y1, X2
	FOLD(Y2, Y1)

	// These two steps leave 12 bytes, and then 8. X3 selects the first 4.
	VPCLMULQDQ $0x10, X0, X1, X2
	VPSRLDQ    $8, X1, X1
	VPXOR      X2, X1, X1
	MOVL       $0xffffffff, AX
	VMOVD      AX, X3
	VPAND      X3, X1, X2
	VPCLMULQDQ $0x00, factors_by4(BX), X2, X2
	VPSRLDQ    $4, X1, X1
	VPXOR      X2, X1, X1

	// The register is the remainder of those 8.
	VPAND      X3, X1, X2
	VPCLMULQDQ $0x00, factors_quotient(BX), X2, X2
	VPAND      X3, X2, X2
	VPCLMULQDQ $0x00, factors_polynomial(BX), X2, X2
	VPXOR      X2, X1, X1
	VPEXTRD    $1, X1, AX
	MOVL       AX, register+48(FP)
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
