//go:build !purego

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

// func lookUp(p *probe, table wordTable, text []byte, bounds []int) (misses int)
TEXT ·lookUp(SB), NOSPLIT, $0-88
	MOVQ p+0(FP), DI
	MOVQ table_base+8(FP), R8
	MOVQ text_base+32(FP), SI
	MOVQ bounds_base+56(FP), R9
	MOVQ bounds_len+64(FP), R10
	DECQ R10
	LEAQ ·wordMasks(SB), R11
	MOVQ $const_mix1, R12
	MOVQ $const_mix2, R13
	MOVQ $(const_maxWordBytes+1), R14
	LEAQ probe_keys(DI), R15
	XORL CX, CX

keys:
	MOVQ       (R9)(CX*8), DX
	MOVQ       8(R9)(CX*8), BX
	SUBQ       DX, BX
	CMPQ       BX, R14
	CMOVQHI    R14, BX
	SHLQ       $5, BX
	MOVQ       (SI)(DX*1), AX
	MOVQ       8(SI)(DX*1), DX
	ANDQ       (R11)(BX*1), AX
	ANDQ       8(R11)(BX*1), DX
	ORQ        16(R11)(BX*1), DX
	MOVQ       AX, wordSlot_lo(R15)
	MOVQ       DX, wordSlot_hi(R15)
	IMULQ      R12, AX
	IMULQ      R13, DX
	ADDQ       DX, AX
	MULQ       table_len+16(FP)
	SHLQ       $4, DX                  // Here a home is an offset in bytes.
	PREFETCHT0 (R8)(DX*1)
	MOVL       DX, probe_homes(DI)(CX*4)
	ADDQ       $wordSlot__size, R15
	INCQ       CX
	CMPQ       CX, R10
	JB         keys

	LEAQ probe_keys(DI), R15
	XORL CX, CX
	XORL SI, SI

compare:
	MOVL probe_homes(DI)(CX*4), DX
	MOVQ wordSlot_lo(R8)(DX*1), AX
	MOVQ wordSlot_hi(R8)(DX*1), BX
	MOVQ BX, DX
	SHRQ $const_wordIDShift, DX
	MOVL DX, probe_ids(DI)(CX*4)
	MOVB CX, probe_missed(DI)(SI*1)
	XORQ wordSlot_lo(R15), AX
	XORQ wordSlot_hi(R15), BX
	SHLQ $const_idBits, BX
	ORQ  BX, AX
	NEGQ AX                         // It sets the carry if the keys differ.
	ADCQ $0, SI
	ADDQ $wordSlot__size, R15
	INCQ CX
	CMPQ CX, R10
	JB   compare

	MOVQ SI, misses+80(FP)
	RET
