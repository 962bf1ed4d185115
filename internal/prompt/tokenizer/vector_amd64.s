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

// func vectorClassify(masks *blockMasks, block *[64]byte)
TEXT ·vectorClassify(SB), NOSPLIT, $0-16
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

// LIST writes the indexes of the bits in the low byte of SI, plus Y0, at DI. It moves all three on.
#define LIST \
	MOVBLZX   SI, AX; \
	SHRQ      $8, SI; \
	VPMOVZXBQ (R8)(AX*8), Y2; \
	VPMOVZXBQ 4(R8)(AX*8), Y3; \
	VPADDQ    Y0, Y2, Y2; \
	VPADDQ    Y0, Y3, Y3; \
	VMOVDQU   Y2, (DI); \
	VMOVDQU   Y3, 32(DI); \
	POPCNTL   AX, AX; \
	LEAQ      (DI)(AX*8), DI; \
	VPADDQ    Y1, Y0, Y0

// func vectorListBits(out *[64]int, set uint64, base int) (n int)
TEXT ·vectorListBits(SB), NOSPLIT, $0-32
	MOVQ         out+0(FP), DI
	MOVQ         set+8(FP), SI
	VPBROADCASTQ base+16(FP), Y0
	POPCNTQ      SI, AX
	MOVQ         AX, n+24(FP)
	MOVL         $8, AX
	VMOVQ        AX, X1
	VPBROADCASTQ X1, Y1
	LEAQ         ·bitIndexes(SB), R8
	LIST
	LIST
	LIST
	LIST
	LIST
	LIST
	LIST
	LIST
	VZEROUPPER
	RET

// func vectorSetKeys(p *probe, c wordCache, text []byte, bounds []int)
TEXT ·vectorSetKeys(SB), NOSPLIT, $0-80
	MOVQ    p+0(FP), DI
	MOVQ    c_base+8(FP), R8
	MOVQ    c_len+16(FP), R13
	DECQ    R13
	MOVQ    text_base+32(FP), SI
	MOVQ    bounds_base+56(FP), R9
	MOVQ    bounds_len+64(FP), R10
	LEAQ    ·keyMasks(SB), R11
	MOVQ    $const_mix1, R12
	MOVL    $const_keyBytes, R14
	LEAQ    probe_keys(DI), R15
	VMOVDQU ·keySalt(SB), Y7
	MOVL    $1, CX                 // the index of the word's end
	JMP     test

word:
	MOVQ         -8(R9)(CX*8), DX
	MOVQ         (R9)(CX*8), BX
	SUBQ         DX, BX
	CMPQ         BX, R14
	CMOVQHI      R14, BX
	SHLQ         $6, BX
	VMOVDQU      (SI)(DX*1), Y0
	VPAND        (R11)(BX*1), Y0, Y0
	VPOR         32(R11)(BX*1), Y0, Y0
	VMOVDQU      Y0, (R15)
	VPXOR        Y7, Y0, Y0
	VPSRLQ       $32, Y0, Y1
	VPMULUDQ     Y1, Y0, Y0
	VEXTRACTI128 $1, Y0, X1
	VPADDQ       X1, X0, X0
	VPSHUFD      $0x4e, X0, X1
	VPADDQ       X1, X0, X0
	VMOVQ        X0, AX
	IMULQ        R12, AX
	SHRQ         $40, AX
	MOVL         AX, (probe_hashes-4)(DI)(CX*4)
	ANDL         R13, AX
	SHLQ         $6, AX
	PREFETCHT0   (R8)(AX*1)
	ADDQ         $const_keyBytes, R15
	INCQ         CX

test:
	CMPQ CX, R10
	JB   word
	VZEROUPPER
	RET

// func vectorReadSlots(p *probe, c wordCache, words int, out []uint32) (n, misses int)
TEXT ·vectorReadSlots(SB), NOSPLIT, $0-80
	MOVQ p+0(FP), DI
	MOVQ c_base+8(FP), R8
	MOVQ c_len+16(FP), R13
	DECQ R13
	MOVQ words+32(FP), R10
	MOVQ out_base+40(FP), R9
	LEAQ probe_keys(DI), R15
	LEAQ probe_missed(DI), SI
	LEAQ probe_hashes(DI)(R10*4), R14
	NEGQ R10
	XORL R11, R11                     // the next miss: ids so far, and words above them
	XORL R12, R12

word:
	// The processor keeps loads in order, so the key and the ids are read between the two reads of the state.
	MOVL    (R14)(R10*4), DX
	ANDL    R13, DX
	SHLQ    $6, DX
	ADDQ    R8, DX
	MOVWLZX R11, CX
	MOVL    cacheSlot_state(DX), AX
	VMOVDQU (R15), Y0
	VPXOR   cacheSlot_key(DX), Y0, Y0
	VMOVDQU cacheSlot_ids(DX), X1
	VMOVDQU X1, (R9)(CX*4)
	VPTEST  Y0, Y0
	CMOVLNE R12, AX
	TESTL   $4, AX
	JNE     many

read:
	CMPL    AX, cacheSlot_state(DX)
	CMOVLNE R12, AX
	MOVL    R11, (SI)
	LEAQ    miss__size(SI), BX
	ANDL    $const_maxCachedIDs, AX
	CMOVQEQ BX, SI
	CMPL    AX, $1                  // It sets the carry for a miss.
	ADCL    $(1<<16), AX
	ADDL    AX, R11
	ADDQ    $const_keyBytes, R15
	INCQ    R10
	JNZ     word

	VZEROUPPER
	MOVWLZX R11, R11
	MOVQ    R11, n+64(FP)
	LEAQ    probe_missed(DI), DI
	SUBQ    DI, SI
	SHRQ    $2, SI
	MOVQ    SI, misses+72(FP)
	RET

many:
	VMOVDQU (cacheSlot_ids+16)(DX), X1
	VMOVDQU X1, 16(R9)(CX*4)
	JMP     read

// func vectorFillSlot(s *cacheSlot, k *cacheKey, ids []uint32, state uint32)
TEXT ·vectorFillSlot(SB), NOSPLIT, $0-44
	MOVQ    s+0(FP), DI
	MOVQ    k+8(FP), AX
	MOVQ    ids_base+16(FP), SI
	MOVQ    ids_len+24(FP), CX
	VMOVDQU (AX), X0
	VMOVDQU 16(AX), X1
	VMOVDQU X0, cacheSlot_key(DI)
	VMOVDQU X1, (cacheSlot_key+16)(DI)

id:
	MOVL -4(SI)(CX*4), AX
	MOVL AX, (cacheSlot_ids-4)(DI)(CX*4)
	DECQ CX
	JNZ  id

	MOVL state+40(FP), AX
	MOVL AX, cacheSlot_state(DI)
	RET

// SCATTER turns the bucket in AX into the slot of the hash in DX. It needs the
// buckets in R8, zero in R9, the number of slots in R11, and mix1 and mix2 in R12 and R13.
#define SCATTER \
	MOVWLZX bucket_filter(R8)(AX*bucket__size), BX; \
	MOVWLZX bucket_seed(R8)(AX*bucket__size), AX; \
	IMULQ   R13, AX; \
	XORQ    DX, AX; \
	IMULQ   R12, AX; \
	SHRQ    $32, AX; \
	IMULQ   R11, AX; \
	SHRQ    $32, AX; \
	SHRQ    $32, DX; \
	BTW     DX, BX; \
	CMOVLCC R9, AX

// func vectorLocate(p *perfectHash, hashes []uint64, slots []uint32, table unsafe.Pointer, slotBytes int)
TEXT ·vectorLocate(SB), NOSPLIT, $0-72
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
	MOVQ       (SI)(CX*8), DX
	SCATTER
	MOVL       AX, (DI)(CX*4)
	IMULQ      slotBytes+64(FP), AX
	PREFETCHT0 (R14)(AX*1)
	INCQ       CX
	CMPQ       CX, R10
	JB         slot

done:
	RET

// func vectorAnswer(b *mergeBatch, rules *merges)
TEXT ·vectorAnswer(SB), NOSPLIT, $0-16
	MOVQ  b+0(FP), DI
	MOVQ  rules+8(FP), AX
	MOVQ  (merges_index+perfectHash_buckets)(AX), R8
	MOVQ  (merges_index+perfectHash_buckets+8)(AX), R9
	MOVQ  (merges_index+perfectHash_slots)(AX), R11
	MOVQ  merges_pairs(AX), R14
	MOVQ  mergeBatch_queued(DI), R10
	MOVQ  $const_mix1, R12
	MOVQ  $const_mix2, R13
	XORL  CX, CX
	TESTQ R10, R10
	JEQ   done

bucket:
	MOVQ       mergeBatch_queries(DI)(CX*8), AX
	SHRQ       $const_rankBits, AX
	IMULQ      R12, AX
	SHRQ       $32, AX
	IMULQ      R9, AX
	SHRQ       $32, AX
	PREFETCHT0 (R8)(AX*bucket__size)
	MOVL       AX, mergeBatch_slots(DI)(CX*4)
	INCQ       CX
	CMPQ       CX, R10
	JB         bucket

	XORL CX, CX
	XORL R9, R9

slot:
	MOVL       mergeBatch_slots(DI)(CX*4), AX
	MOVQ       mergeBatch_queries(DI)(CX*8), DX
	SHRQ       $const_rankBits, DX
	IMULQ      R12, DX
	SCATTER
	MOVL       AX, mergeBatch_slots(DI)(CX*4)
	PREFETCHT0 (R14)(AX*8)
	INCQ       CX
	CMPQ       CX, R10
	JB         slot

	XORL CX, CX
	MOVL $const_noRank, R9

rank:
	MOVL    mergeBatch_slots(DI)(CX*4), AX
	MOVQ    mergeBatch_queries(DI)(CX*8), DX
	ANDNQ   DX, R9, SI
	XORQ    (R14)(AX*8), SI
	CMPQ    SI, R9
	CMOVQHI R9, SI
	SHLL    $const_placeBits, SI
	MOVBLZX DX, BX                          // the place
	ORL     BX, SI
	MOVBLZX DH, AX                          // the word
	IMUL3L  $batchWord__size, AX, AX
	ADDQ    DI, AX
	MOVL    SI, batchWord_ranks(AX)(BX*4)
	INCQ    CX
	CMPQ    CX, R10
	JB      rank

done:
	RET

// func vectorJoin(b *mergeBatch, rules *merges, steps []mergeStep)
TEXT ·vectorJoin(SB), NOSPLIT, $0-40
	MOVQ  b+0(FP), DI
	MOVQ  rules+8(FP), AX
	MOVQ  merges_merged(AX), R14
	MOVQ  steps_base+16(FP), SI
	MOVQ  steps_len+24(FP), R15
	LEAQ  (SI)(R15*mergeStep__size), R15
	XORL  R13, R13                      // queries
	JMP   test

step:
	MOVL    mergeStep_word(SI), R12
	IMUL3L  $batchWord__size, R12, R8
	ADDQ    DI, R8
	MOVL    mergeStep_best(SI), R9
	MOVBLZX R9, CX                    // the place
	SHRL    $const_placeBits, R9
	TESTQ   R14, R14
	JEQ     made
	MOVL    (R14)(R9*4), R9

made:
	MOVQ   mergeBatch_tokens(DI)(R12*8), AX
	BZHIQ  CX, AX, R10                               // the tokens before
	ANDNQ  AX, R10, R11
	BLSRQ  R11, R11
	TZCNTQ R11, DX                                   // the place of the token that goes
	BLSRQ  R11, R11                                  // the tokens after
	BTRQ   DX, AX
	MOVQ   AX, mergeBatch_tokens(DI)(R12*8)
	SHLL   $const_placeBits, R12
	MOVL   R9, batchWord_ids(R8)(CX*4)
	MOVL   $const_noMerge, batchWord_ranks(R8)(CX*4)
	MOVL   $const_noMerge, batchWord_ranks(R8)(DX*4)

	// Each query is written, and kept only if there is a neighbour. With none, the counts of zeros set the carry.
	LZCNTQ R10, DX
	NOTL   DX
	MOVQ   R13, BX
	SBBQ   $-1, R13
	ANDL   $(const_maxBatchSymbols-1), DX
	MOVL   batchWord_ids(R8)(DX*4), AX
	SHLQ   $const_idBits, AX
	ORQ    R9, AX
	SHLQ   $const_rankBits, AX
	ORL    R12, DX
	ORQ    DX, AX
	MOVQ   AX, mergeBatch_queries(DI)(BX*8)

	TZCNTQ R11, DX
	MOVQ   R13, BX
	SBBQ   $-1, R13
	ANDL   $(const_maxBatchSymbols-1), DX
	MOVL   batchWord_ids(R8)(DX*4), AX
	SHLQ   $const_idBits, R9
	ORQ    R9, AX
	SHLQ   $const_rankBits, AX
	ORL    R12, CX
	ORQ    CX, AX
	MOVQ   AX, mergeBatch_queries(DI)(BX*8)
	ADDQ   $mergeStep__size, SI

test:
	CMPQ SI, R15
	JB   step
	MOVQ R13, mergeBatch_queued(DI)
	RET

// func vectorNextSteps(b *mergeBatch, steps []mergeStep) (n int)
TEXT ·vectorNextSteps(SB), NOSPLIT, $0-40
	MOVQ b+0(FP), R8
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
	CMPL    (mergeBatch_tokens+4)(R8)(BX*8), $0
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

// PACK writes at DI the ids at SI whose bits are in the low byte of BX. It moves all three on.
#define PACK \
	MOVBLZX   BX, AX; \
	VPMOVZXBD (R8)(AX*8), Y0; \
	VPERMD    (SI), Y0, Y0; \
	VMOVDQU   Y0, (DI); \
	POPCNTL   AX, AX; \
	LEAQ      (DI)(AX*4), DI; \
	ADDQ      $32, SI; \
	SHRQ      $8, BX

// func vectorListIDs(out, ids *[64]uint32, places uint64) (n int)
TEXT ·vectorListIDs(SB), NOSPLIT, $0-32
	MOVQ    out+0(FP), DI
	MOVQ    ids+8(FP), SI
	MOVQ    places+16(FP), BX
	POPCNTQ BX, AX
	MOVQ    AX, n+24(FP)
	LEAQ    ·bitIndexes(SB), R8

sixteen:
	PACK
	PACK
	JNZ sixteen
	VZEROUPPER
	RET
