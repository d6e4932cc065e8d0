#include "textflag.h"

// Ordinary stores pass neither earlier loads nor earlier stores on amd64.
// SFENCE is for registers, which may be mapped write-combining.

// func storeRecord(record *uint32, v uint32)
TEXT ·storeRecord(SB), NOSPLIT, $0-12
	MOVQ record+0(FP), AX
	MOVL v+8(FP), BX
	MOVL BX, (AX)
	RET

// func ringDoorbell(record *uint32, v uint32, register *uint64, doorbell uint64)
TEXT ·ringDoorbell(SB), NOSPLIT, $0-32
	MOVQ record+0(FP), AX
	MOVL v+8(FP), BX
	MOVQ register+16(FP), CX
	MOVQ doorbell+24(FP), DX
	MOVL BX, (AX)
	SFENCE
	MOVQ DX, (CX)
	SFENCE
	RET

// func loadBarrier()
TEXT ·loadBarrier(SB), NOSPLIT, $0-0
	LFENCE
	RET
