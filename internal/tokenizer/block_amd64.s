#include "go_asm.h"
#include "textflag.h"

// A range of bytes is tested by moving its first to -128 and comparing, signed, with -128 plus its length.
DATA consts<>+0(SB)/1, $0x20
DATA consts<>+1(SB)/1, $0x0a
DATA consts<>+2(SB)/1, $0x0d
DATA consts<>+3(SB)/1, $0x27
DATA consts<>+4(SB)/1, $(0x80-0x61) // a to z
DATA consts<>+5(SB)/1, $(0x80+26)
DATA consts<>+6(SB)/1, $(0x80-0x30) // 0 to 9
DATA consts<>+7(SB)/1, $(0x80+10)
DATA consts<>+8(SB)/1, $(0x80-0x09) // tab to carriage return
DATA consts<>+9(SB)/1, $(0x80+5)
GLOBL consts<>(SB), RODATA|NOPTR, $10

// STORE writes the high bit of each byte of two vectors to a field of the masks.
#define STORE(a, b, field) \
	VPMOVMSKB a, AX; \
	VPMOVMSKB b, BX; \
	SHLQ $32, BX; \
	ORQ BX, AX; \
	MOVQ AX, field(DI)

#define EQUAL(offset, a, b) \
	VPBROADCASTB consts<>+offset(SB), Y6; \
	VPCMPEQB Y0, Y6, a; \
	VPCMPEQB Y1, Y6, b

#define RANGE(shift, limit, field) \
	VPBROADCASTB consts<>+shift(SB), Y6; \
	VPBROADCASTB consts<>+limit(SB), Y7; \
	VPADDB Y0, Y6, Y2; \
	VPADDB Y1, Y6, Y3; \
	VPCMPGTB Y2, Y7, Y2; \
	VPCMPGTB Y3, Y7, Y3; \
	STORE(Y2, Y3, field)

// func classify(masks *blockMasks, block *[64]byte)
TEXT ·classify(SB), NOSPLIT, $0-16
	MOVQ    masks+0(FP), DI
	MOVQ    block+8(FP), SI
	VMOVDQU (SI), Y0
	VMOVDQU 32(SI), Y1
	STORE(Y0, Y1, blockMasks_high)
	EQUAL(0, Y2, Y3)
	STORE(Y2, Y3, blockMasks_space)
	EQUAL(1, Y2, Y3)
	EQUAL(2, Y4, Y5)
	VPOR    Y4, Y2, Y2
	VPOR    Y5, Y3, Y3
	STORE(Y2, Y3, blockMasks_newline)
	EQUAL(3, Y2, Y3)
	STORE(Y2, Y3, blockMasks_quote)
	RANGE(6, 7, blockMasks_digit)
	RANGE(8, 9, blockMasks_control)

	// Setting bit 5 makes letters lower case.
	VPBROADCASTB consts<>+0(SB), Y6
	VPOR    Y6, Y0, Y0
	VPOR    Y6, Y1, Y1
	RANGE(4, 5, blockMasks_letter)
	VZEROUPPER
	RET
