package wire

import (
	"encoding/json/v2"
	"errors"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt"
)

// FilesSubject, with a worker's id as a further token, is where a router asks its agent for the engine's tokenizer.
const FilesSubject = "files"

const (
	// MaxPiece bounds a piece of an archive, so that it does not hold up the agent's reports for long.
	MaxPiece = 256 << 10
	// maxArchive allows for base64.
	maxArchive = prompt.MaxFilesBytes/3*4 + 1<<20
)

// A FilesQuery asks for the digest of the files as they are now, if its own is
// zero, and else for a piece of the archive that has that digest.
type FilesQuery struct {
	Digest prompt.Digest
	Offset int
}

// Append appends the query's encoding.
func (q FilesQuery) Append(dst []byte) []byte {
	return appendNumbers(append(dst, q.Digest[:]...), uint64(q.Offset))
}

// Decode fills in a zero query.
func (q *FilesQuery) Decode(data []byte) error {
	r := reader{data: data}
	copy(q.Digest[:], r.bytes(len(q.Digest)))
	q.Offset = r.count(maxArchive)
	return r.finish()
}

// A FilesAnswer has the digest, the size of the archive and any piece that was asked for, or else a problem.
type FilesAnswer struct {
	Digest  prompt.Digest
	Size    int
	Problem string
	Piece   []byte
}

// Append appends the answer's encoding.
func (a *FilesAnswer) Append(dst []byte) []byte {
	problem := a.Problem[:min(len(a.Problem), maxText)]
	dst = appendNumbers(append(dst, a.Digest[:]...), uint64(a.Size), uint64(len(problem)))
	return append(append(dst, problem...), a.Piece...)
}

// Decode fills in a zero answer, whose piece is part of data.
func (a *FilesAnswer) Decode(data []byte) error {
	r := reader{data: data}
	copy(a.Digest[:], r.bytes(len(a.Digest)))
	a.Size = r.count(maxArchive)
	a.Problem = strings.ToValidUTF8(string(r.bytes(r.count(maxText))), "")
	a.Piece = r.rest()
	return r.finish()
}

// Pack returns the archive of a tokenizer's files. Equal files give equal bytes.
func Pack(files prompt.Files) ([]byte, error) { return json.Marshal(files, json.Deterministic(true)) }

// Unpack is the reverse of Pack, and checks the files against their digest.
func Unpack(archive []byte, digest prompt.Digest) (files prompt.Files, err error) {
	if err := json.Unmarshal(archive, &files); err != nil || files.Digest() != digest {
		return nil, errors.New("the files do not match their digest")
	}
	return files, nil
}
