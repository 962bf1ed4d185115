package dialect

import (
	"bytes"
	"fmt"
	"strings"
)

// KeepAlive is a comment, which every client skips.
const KeepAlive = ": keep-alive\n\n"

// FirstEvent returns the first event with its blank line, and its data, which shares its memory.
func FirstEvent(events []byte) (event []byte, data string) {
	rest := view(events)
	for rest != "" {
		var line string
		if line, rest, _ = strings.Cut(rest, "\n"); line == "" || line == "\r" {
			break
		}
		if text, ok := strings.CutPrefix(line, "data:"); ok && data == "" {
			data = strings.TrimSpace(text)
		} else if ok {
			data = splitData
		}
	}
	return events[:len(events)-len(rest)], data
}

// AppendWithData appends an event with other data in place of its own.
func AppendWithData(dst, event []byte, own, other string) []byte {
	before, after, _ := strings.Cut(view(event), own)
	return append(append(append(dst, before...), other...), after...)
}

// splitData stands for data on several lines, which no engine sends. No dialect understands it.
const splitData = `{"lines":"several"}`

// WholeEvents returns the length of the longest prefix of data that ends in a blank line.
func WholeEvents(data []byte) int {
	for end := len(data); end > 0; end = bytes.LastIndexByte(data[:end-1], '\n') + 1 {
		if bytes.HasSuffix(data[:end], []byte("\n\n")) || bytes.HasSuffix(data[:end], []byte("\n\r\n")) {
			return end
		}
	}
	return 0
}

// appendTyped appends an event that has its type both as its name and in its data. The format gives the other members.
func appendTyped(dst []byte, kind, format string, args ...any) []byte {
	dst = fmt.Appendf(dst, "event: %s\ndata: {\"type\":\"%[1]s\"", kind)
	return append(fmt.Appendf(dst, format, args...), "}\n\n"...)
}
