package tokenizer

// DeepSeek splits in three stages: numbers, then runs of Chinese and Japanese, then words.
// One pass does the work of all three, and in ASCII it differs little from Llama 3's.
var (
	deepSeekStages = []string{triplePattern, cjkPattern, deepSeekPattern}
	splitDeepSeek  = blockStyle{kin: deepSeekKin, digits: 3}.split
)

// appendDeepSeekEnds appends the ends of at least one word.
func appendDeepSeekEnds(ends []int, text []byte, at int) []int {
	if end := skipDigits(text, at, 3); end > at {
		return append(ends, end)
	}
	for text = text[:deepSeekStop(text, at)]; at < len(text); ends = append(ends, at) {
		at = deepSeekEnd(text, at)
	}
	return ends
}

// deepSeekStop returns a place that no word crosses: where one of the
// first two stages cuts, or before that the end of a run of letters.
func deepSeekStop(text []byte, at int) int {
	if isCJK(text[at:]) {
		return cjkEnd(text, at)
	}
	for inWord := false; at < len(text); {
		kind, next := classAt(text, at)
		if kind == number || inWord && kind&(letter|mark) == 0 || next == at+3 && isCJK(text[at:]) {
			break
		}
		inWord, at = kind&(letter|mark) != 0, next
	}
	return at
}
