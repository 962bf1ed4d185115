//go:build !purego

#include "textflag.h"

// The tables are indexed by the low four bits of the byte after a backslash.
DATA tables<>+0(SB)/8, $0x0000007400720000  // r and t
DATA tables<>+8(SB)/8, $0x006e000000000000  // n
DATA tables<>+16(SB)/8, $0x00000009000d0000 // what those three stand for
DATA tables<>+24(SB)/8, $0x000a000000000000
DATA tables<>+32(SB)/8, $0x0066750000620000 // b, u and f
DATA tables<>+40(SB)/8, $0
DATA tables<>+48(SB)/1, $0x5c               // a backslash
GLOBL tables<>(SB), RODATA|NOPTR, $49

// KEEP writes at DI those of the first eight bytes of x whose bits are in the low byte of BX, and moves DI and BX on.
#define KEEP(x) \
	MOVBLZX BX, AX; \
	SHRL    $8, BX; \
	ADDL    AX, AX; \
	VPSHUFB (R8)(AX*8), x, X4; \
	VMOVQ   X4, (DI); \
	POPCNTL AX, AX; \
	ADDQ    AX, DI

#define KEEP32 \
	VEXTRACTI128 $1, Y0, X1; \
	VPSRLDQ      $8, X0, X2; \
	VPSRLDQ      $8, X1, X3; \
	KEEP(X0); \
	KEEP(X2); \
	KEEP(X1); \
	KEEP(X3)

// Each backslash is replaced by what its escape stands for, and the byte after it is dropped.
//
// func decodeVectors(dst []byte, s string) (written, read int)
TEXT ·decodeVectors(SB), NOSPLIT, $0-56
	MOVQ           dst_base+0(FP), DI
	MOVQ           s_base+24(FP), SI
	MOVQ           s_len+32(FP), R9
	LEAQ           -32(SI)(R9*1), R9
	LEAQ           ·keptBytes(SB), R8
	VBROADCASTI128 tables<>+0(SB), Y8
	VBROADCASTI128 tables<>+16(SB), Y9
	VBROADCASTI128 tables<>+32(SB), Y10
	VPBROADCASTB   tables<>+48(SB), Y11
	XORL           R10, R10             // 1 if the first byte is the second of an escape

block:
	VMOVDQU   (SI), Y0
	VMOVDQU   1(SI), Y1
	VPCMPEQB  Y0, Y11, Y2
	VPMOVMSKB Y2, CX
	VPSHUFB   Y1, Y10, Y3
	VPCMPEQB  Y1, Y3, Y3
	VPMOVMSKB Y3, DX
	VPSHUFB   Y1, Y8, Y3
	VPCMPEQB  Y1, Y3, Y3
	VPSHUFB   Y1, Y9, Y4
	VPBLENDVB Y3, Y4, Y1, Y1
	VPBLENDVB Y2, Y1, Y0, Y0

	// In a run of backslashes every other one starts an escape. Adding the first bit of
	// each run that starts at an odd place clears that run, which tells the two kinds apart.
	NOTL R10
	ANDL R10, CX
	NOTL R10
	LEAL (CX)(CX*1), AX
	NOTL AX
	ANDL CX, AX
	ANDL $0xaaaaaaaa, AX
	ADDL CX, AX
	XORL $0xaaaaaaaa, AX
	ANDL AX, CX              // the starts of escapes
	LEAL (R10)(CX*2), BX
	NOTL BX                  // the bytes to keep
	ANDL CX, DX
	JNE  stop
	SHRL $31, CX
	MOVL CX, R10
	KEEP32
	ADDQ $32, SI
	CMPQ SI, R9
	JB   block
	ADDQ R10, SI
	JMP  done

stop:
	LEAL    -1(DX), CX
	NOTL    DX
	ANDL    DX, CX     // the bytes before the first escape that is left to the caller
	ANDL    CX, BX
	POPCNTL CX, CX
	ADDQ    CX, SI
	KEEP32

done:
	VZEROUPPER
	SUBQ dst_base+0(FP), DI
	SUBQ s_base+24(FP), SI
	MOVQ DI, written+40(FP)
	MOVQ SI, read+48(FP)
	RET
