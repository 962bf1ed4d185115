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
DATA consts<>+10(SB)/1, $(0x80-0x21) // ! to ~
DATA consts<>+11(SB)/1, $(0x80+94)
DATA consts<>+12(SB)/1, $(0x80-0x41) // A to Z
DATA consts<>+13(SB)/1, $0x2f
GLOBL consts<>(SB), RODATA|NOPTR, $14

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
	EQUAL(13, Y2, Y3)
	STORE(Y2, Y3, blockMasks_slash)
	RANGE(12, 5, blockMasks_upper)
	RANGE(6, 7, blockMasks_digit)
	RANGE(8, 9, blockMasks_control)
	RANGE(10, 11, blockMasks_visible)

	// Setting bit 5 makes letters lower case.
	VPBROADCASTB consts<>+0(SB), Y6
	VPOR    Y6, Y0, Y0
	VPOR    Y6, Y1, Y1
	RANGE(4, 5, blockMasks_letter)
	VZEROUPPER
	RET

// func setKeys(p *probe, text []byte, bounds []int)
TEXT ·setKeys(SB), NOSPLIT, $0-56
	MOVQ p+0(FP), DI
	MOVQ text_base+8(FP), SI
	MOVQ bounds_base+32(FP), R9
	MOVQ bounds_len+40(FP), R10
	LEAQ ·wordMasks(SB), R11
	MOVQ $const_mix1, R12
	MOVQ $const_mix2, R13
	MOVQ $(const_maxWordBytes+1), R14
	LEAQ probe_keys(DI), R15
	MOVL $1, CX                        // the index of the word's end

word:
	MOVQ    -8(R9)(CX*8), DX
	MOVQ    (R9)(CX*8), BX
	SUBQ    DX, BX
	CMPQ    BX, R14
	CMOVQHI R14, BX
	SHLQ    $5, BX
	MOVQ    (SI)(DX*1), AX
	MOVQ    8(SI)(DX*1), DX
	ANDQ    (R11)(BX*1), AX
	ANDQ    8(R11)(BX*1), DX
	ORQ     16(R11)(BX*1), DX
	MOVQ    AX, wordSlot_lo(R15)
	MOVQ    DX, wordSlot_hi(R15)
	XORQ    R12, AX
	XORQ    R13, DX
	MULQ    DX
	XORQ    DX, AX
	MOVQ    AX, (probe_hashes-8)(DI)(CX*8)
	ADDQ    $wordSlot__size, R15
	INCQ    CX
	CMPQ    CX, R10
	JB      word
	RET

// func locate(p *perfectHash, hashes []uint64, slots []uint32, table unsafe.Pointer, slotBytes int)
TEXT ·locate(SB), NOSPLIT, $0-72
	MOVQ  p+0(FP), AX
	MOVQ  perfectHash_buckets(AX), R8
	MOVQ  (perfectHash_buckets+8)(AX), R9
	MOVQ  perfectHash_slots(AX), R11
	MOVQ  hashes_base+8(FP), SI
	MOVQ  hashes_len+16(FP), R10
	MOVQ  slots_base+32(FP), DI
	MOVQ  table+56(FP), R14
	MOVQ  $const_mix1, R12
	MOVQ  $const_mix2, R13
	XORL  CX, CX
	TESTQ R10, R10
	JEQ   done

bucket:
	MOVL       4(SI)(CX*8), AX
	IMULQ      R9, AX
	SHRQ       $32, AX
	PREFETCHT0 (R8)(AX*bucket__size)
	MOVL       AX, (DI)(CX*4)
	INCQ       CX
	CMPQ       CX, R10
	JB         bucket

	XORL CX, CX
	XORL R9, R9

slot:
	MOVL       (DI)(CX*4), AX
	MOVWLZX    bucket_filter(R8)(AX*bucket__size), BX
	MOVWLZX    bucket_seed(R8)(AX*bucket__size), AX
	IMULQ      R13, AX
	XORQ       (SI)(CX*8), AX
	IMULQ      R12, AX
	SHRQ       $32, AX
	IMULQ      R11, AX
	SHRQ       $32, AX
	MOVL       4(SI)(CX*8), DX
	BTW        DX, BX                                 // filterBit
	CMOVLCC    R9, AX
	MOVL       AX, (DI)(CX*4)
	IMULQ      slotBytes+64(FP), AX
	PREFETCHT0 (R14)(AX*1)
	INCQ       CX
	CMPQ       CX, R10
	JB         slot

done:
	RET

// func compare(p *probe, table *wordTable, n int) (misses int)
TEXT ·compare(SB), NOSPLIT, $0-32
	MOVQ p+0(FP), DI
	MOVQ table+8(FP), AX
	MOVQ wordTable_slots(AX), R8
	MOVQ n+16(FP), R10
	LEAQ probe_keys(DI), R15
	XORL CX, CX
	XORL SI, SI

word:
	MOVL probe_homes(DI)(CX*4), DX
	ADDQ DX, DX
	MOVQ wordSlot_lo(R8)(DX*8), AX
	MOVQ wordSlot_hi(R8)(DX*8), BX
	MOVQ BX, DX
	SHRQ $const_wordIDShift, DX
	MOVL DX, probe_ids(DI)(CX*4)
	MOVW CX, probe_missed(DI)(SI*2)
	XORQ wordSlot_lo(R15), AX
	XORQ wordSlot_hi(R15), BX
	SHLQ $const_idBits, BX
	ORQ  BX, AX
	NEGQ AX                         // It sets the carry if the keys differ.
	ADCQ $0, SI
	ADDQ $wordSlot__size, R15
	INCQ CX
	CMPQ CX, R10
	JB   word

	MOVQ SI, misses+24(FP)
	RET

// func vectorNextSteps(words *[128]batchWord, steps []mergeStep) (n int)
TEXT ·vectorNextSteps(SB), NOSPLIT, $0-40
	MOVQ words+0(FP), R8
	MOVQ steps_base+8(FP), SI
	MOVQ steps_len+16(FP), CX
	MOVQ SI, DI
	MOVL $const_noMerge, R9
	XORL DX, DX

word:
	MOVL    mergeStep_word(SI), BX
	IMUL3Q  $batchWord__size, BX, AX
	VMOVDQU (R8)(AX*1), Y0
	VPMINUD 32(R8)(AX*1), Y0, Y0
	VPMINUD 64(R8)(AX*1), Y0, Y0
	VPMINUD 96(R8)(AX*1), Y0, Y0
	CMPL    (batchWord_tokens+4)(R8)(AX*1), $0
	JEQ     least
	VPMINUD 128(R8)(AX*1), Y0, Y0
	VPMINUD 160(R8)(AX*1), Y0, Y0
	VPMINUD 192(R8)(AX*1), Y0, Y0
	VPMINUD 224(R8)(AX*1), Y0, Y0

least:
	VEXTRACTI128 $1, Y0, X1
	VPMINUD      X1, X0, X0
	VPSHUFD      $0x4e, X0, X1
	VPMINUD      X1, X0, X0
	VPSHUFD      $0xb1, X0, X1
	VPMINUD      X1, X0, X0
	VMOVD        X0, AX
	MOVL         AX, mergeStep_best(DI)(DX*8)
	MOVL         BX, mergeStep_word(DI)(DX*8)
	CMPL         AX, R9
	ADCQ         $0, DX
	ADDQ         $mergeStep__size, SI
	DECQ         CX
	JNZ          word

	VZEROUPPER
	MOVQ DX, n+32(FP)
	RET

// func prefetch(slot *cacheSlot)
TEXT ·prefetch(SB), NOSPLIT, $0-8
	MOVQ       slot+0(FP), AX
	PREFETCHT0 (AX)
	RET
