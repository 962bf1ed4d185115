//go:build !purego

#include "textflag.h"

#define SPLAT(c, x, y) \
	MOVL         $c, DX; \
	VMOVD        DX, x; \
	VPBROADCASTB x, y

// func skipVectors(s string, i int) int
TEXT ·skipVectors(SB), NOSPLIT, $0-32
	MOVQ s_base+0(FP), SI
	MOVQ s_len+8(FP), CX
	MOVQ i+16(FP), AX
	SUBQ $32, CX
	SPLAT(0x5c, X8, Y8)   // backslash
	SPLAT(0x22, X9, Y9)   // quote
	SPLAT(0x1f, X10, Y10) // the last control character
	SPLAT(0x6e, X11, Y11) // n
	SPLAT(0x72, X12, Y12) // r
	SPLAT(0x74, X13, Y13) // t

loop:
	CMPQ       AX, CX
	JGE        done
	PREFETCHT0 512(SI)(AX*1)
	VMOVDQU    (SI)(AX*1), Y0  // these bytes
	VMOVDQU    1(SI)(AX*1), Y1 // and the byte after each
	VPCMPEQB   Y0, Y8, Y2
	VPCMPEQB   Y1, Y9, Y3
	VPCMPEQB   Y1, Y11, Y4
	VPCMPEQB   Y1, Y12, Y5
	VPCMPEQB   Y1, Y13, Y6
	VPOR       Y4, Y5, Y4
	VPOR       Y4, Y6, Y4
	VPANDN     Y2, Y4, Y2      // a backslash before anything but n, r or t
	VPXOR      Y2, Y3, Y2      // that, or a quote next, but not both
	VPMINUB    Y0, Y10, Y7
	VPCMPEQB   Y0, Y7, Y7      // a control character
	VPOR       Y2, Y7, Y2
	VPMOVMSKB  Y2, DX
	TESTL      DX, DX
	JNZ        found
	ADDQ       $32, AX
	JMP        loop

found:
	BSFL DX, DX
	ADDQ DX, AX

done:
	VZEROUPPER
	MOVQ AX, ret+24(FP)
	RET
