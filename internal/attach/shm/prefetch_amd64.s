//go:build linux && !gords_portable

#include "go_asm.h"
#include "textflag.h"

// func claim(lines *[prefetchStep]byte)
TEXT ·claim(SB), NOSPLIT, $0-8
	MOVQ lines+0(FP), AX
	LEAQ const_prefetchStep(AX), CX

next:
	BYTE $0x0f; BYTE $0x0d; BYTE $0x08 // PREFETCHW (AX), which the assembler lacks
	ADDQ $64, AX
	CMPQ AX, CX
	JNE  next
	RET

// func fetch(lines *[prefetchStep]byte)
TEXT ·fetch(SB), NOSPLIT, $0-8
	MOVQ lines+0(FP), AX
	LEAQ const_prefetchStep(AX), CX

next:
	PREFETCHT0 (AX)
	ADDQ       $64, AX
	CMPQ       AX, CX
	JNE        next
	RET
