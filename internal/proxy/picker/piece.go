package picker

import "google.golang.org/protobuf/encoding/protowire"

// Each token of a reply is a message to the picker and one back. So the messages that carry a piece of
// a body are read and written here, with no allocation, and without decoding the metadata that each repeats.

// A side is the request or the reply, by the numbers of its body's field in a ProcessingRequest and in a ProcessingResponse.
type side struct{ in, out protowire.Number }

var requestSide, replySide = side{4, 3}, side{5, 4}

// readPiece returns the piece of a body that a ProcessingRequest holds, if it is well formed and does.
func (s side) readPiece(message []byte) (piece []byte, last, ok bool) {
	const data, endOfStream, firstKind, lastKind = 1, 2, 2, 7
	var body []byte
	for len(message) > 0 {
		number, kind, value, rest := cutField(message)
		if rest == nil || number >= firstKind && number <= lastKind && (number != s.in || kind != protowire.BytesType || ok) {
			return nil, false, false
		}
		if message = rest; number == s.in {
			body, ok = value, true
		}
	}
	for len(body) > 0 {
		number, kind, value, rest := cutField(body)
		switch body = rest; {
		case rest == nil:
			return nil, false, false
		case number == data && kind == protowire.BytesType:
			piece = value
		case number == endOfStream && kind == protowire.VarintType:
			flag, _ := protowire.ConsumeVarint(value)
			last = flag != 0
		}
	}
	return piece, last, ok
}

// cutField returns a message's first field, with any length taken off its value. Rest is nil if it is malformed.
func cutField(message []byte) (number protowire.Number, kind protowire.Type, value, rest []byte) {
	number, kind, start := protowire.ConsumeTag(message)
	if start < 0 {
		return 0, 0, nil, nil
	}
	size := protowire.ConsumeFieldValue(number, kind, message[start:])
	if size < 0 {
		return 0, 0, nil, nil
	}
	if value = message[start:][:size]; kind == protowire.BytesType {
		value, _ = protowire.ConsumeBytes(value)
	}
	return number, kind, value, message[start+size:]
}

// appendPiece appends the ProcessingResponse that passes a piece of a body on.
func (s side) appendPiece(dst, piece []byte, last bool) []byte {
	// The fields lead through BodyResponse, CommonResponse, BodyMutation and StreamedBodyResponse.
	path := [...]protowire.Number{s.out, 1, 3, 3, 1}
	end := []byte{2 << 3, 1}
	if !last {
		end = nil
	}
	var sizes [len(path)]int
	sizes[4] = len(piece)
	sizes[3] = 1 + protowire.SizeBytes(len(piece)) + len(end)
	for i := 2; i >= 0; i-- {
		sizes[i] = 1 + protowire.SizeBytes(sizes[i+1])
	}
	for i, number := range path {
		dst = protowire.AppendVarint(protowire.AppendTag(dst, number, protowire.BytesType), uint64(sizes[i]))
	}
	return append(append(dst, piece...), end...)
}
