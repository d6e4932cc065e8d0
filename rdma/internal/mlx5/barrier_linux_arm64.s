#include "textflag.h"

// A device is in the outer shareable domain.
#define OSHLD $1
#define OSHST $2
#define OSH $3
#define ST $14

// func storeRecord(record *uint32, v uint32)
TEXT ·storeRecord(SB), NOSPLIT, $0-12
	MOVD  record+0(FP), R0
	MOVWU v+8(FP), R1
	DMB   OSH
	MOVW  R1, (R0)
	RET

// func ringDoorbell(record *uint32, v uint32, register *uint64, doorbell uint64)
TEXT ·ringDoorbell(SB), NOSPLIT, $0-32
	MOVD  record+0(FP), R0
	MOVWU v+8(FP), R1
	MOVD  register+16(FP), R2
	MOVD  doorbell+24(FP), R3
	DMB   OSHST
	MOVW  R1, (R0)
	DSB   ST
	MOVD  R3, (R2)
	DSB   ST
	RET

// func loadBarrier()
TEXT ·loadBarrier(SB), NOSPLIT, $0-0
	DMB OSHLD
	RET
