package wire

import (
	"bytes"
	"compress/gzip"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/stoker-llm/stoker/internal/engine"
)

const (
	// MaxPart bounds the body of one part of a WorkerAnswer. With the largest beat and a reply's head, it fits a message.
	MaxPart = 1<<20 - 64<<10
	// MaxRegistration bounds a registration's JSON, and MaxPacked what is sent of it. An
	// engine's list of models is at most 32 MiB, and a registration repeats the names in it.
	MaxRegistration, MaxPacked = 64 << 20, 16 << 20

	// TakesParts is the First of a query about the worker from a router that takes a compressed answer in several parts.
	TakesParts = 1
	gzipMagic  = "\x1f\x8b"
)

// A Description is the body of a WorkerAnswer, with its parts joined.
type Description struct {
	Beat         Report
	Registration Registration
}

// An engine's own entry for a model is passed on as it is.
var lenient = json.JoinOptions(jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true))

// Pack returns the registration's encoding, which is compressed if it does not fit one part.
func (r *Registration) Pack() ([]byte, error) {
	text, err := json.Marshal(r, lenient)
	if err != nil || len(text) <= MaxPart {
		return text, err
	}
	var packed bytes.Buffer
	if len(text) <= MaxRegistration {
		zipper, _ := gzip.NewWriterLevel(&packed, gzip.BestSpeed) // The level is valid, and a buffer takes any write.
		_, _ = zipper.Write(text)
		_ = zipper.Close()
	}
	if len(text) > MaxRegistration || packed.Len() > MaxPacked {
		return nil, fmt.Errorf("the engine's %d models and adapters take %d MiB to describe, and the limit is %d MiB, or %d MiB compressed",
			len(r.Models), len(text)>>20, MaxRegistration>>20, MaxPacked>>20)
	}
	return packed.Bytes(), nil
}

// PackWhole is Pack for an older router, which takes one part of plain JSON. If need be, each adapter's entry is cut down to its name.
func (r Registration) PackWhole() ([]byte, error) {
	text, err := json.Marshal(&r, lenient)
	if err == nil && len(text) > MaxPart {
		r.Models = slices.Clone(r.Models)
		for i, m := range r.Models {
			if m.Parent != "" {
				r.Models[i].Entry, _ = json.Marshal(map[string]string{"id": m.ID, "object": "model"}, lenient) // Strings cannot fail.
			}
		}
		text, err = json.Marshal(&r, lenient)
	}
	if len(text) > MaxPart {
		return nil, fmt.Errorf("the engine's %d models and adapters do not fit one message of the bus; upgrade this router", len(r.Models))
	}
	return text, err
}

// Describe returns the bodies of a WorkerAnswer's parts, given a packed registration.
func Describe(beat *Report, packed []byte) [][]byte {
	encoded, parts := beat.Append(nil), slices.Collect(slices.Chunk(packed, MaxPart))
	parts[0] = slices.Concat(appendNumbers(nil, uint64(len(encoded))), encoded, parts[0])
	return parts
}

// Decode fills in a zero description, and checks it.
func (d *Description) Decode(data []byte) error {
	r, reg := reader{data: data}, &d.Registration
	if err := d.Beat.Decode(r.bytes(r.count(len(data)))); err != nil {
		return err
	}
	text, err := unpack(r.rest())
	if err != nil {
		return err
	}
	if err := json.Unmarshal(text, reg, lenient); err != nil {
		return err
	}
	switch {
	case d.Beat.Kind != BeatReport || reg.Ranks < 1 || reg.Ranks != len(d.Beat.Positions):
		return fmt.Errorf("the registration has %d ranks and its beat %d", reg.Ranks, len(d.Beat.Positions))
	case reg.BlockSize < 1 || reg.BlockSize > engine.MaxBlockSize || reg.CacheTokens < 0 || reg.Slots < 0 || reg.HeaderRank < 0:
		return errors.New("the block size, capacity, slots or header rank are out of range")
	case len(reg.Models) == 0 || slices.ContainsFunc(reg.Models, func(m Model) bool { return m.ID == "" || m.Entry.Kind() != '{' }):
		return errors.New("there is no model, or one lacks its id or entry")
	}
	_, err = reg.Spec()
	return err
}

func unpack(packed []byte) ([]byte, error) {
	if !bytes.HasPrefix(packed, []byte(gzipMagic)) {
		return packed, nil
	}
	unzipper, err := gzip.NewReader(bytes.NewReader(packed))
	if err != nil {
		return nil, err
	}
	text, err := io.ReadAll(io.LimitReader(unzipper, MaxRegistration+1))
	if len(text) > MaxRegistration {
		return nil, fmt.Errorf("the registration is over the limit of %d MiB", MaxRegistration>>20)
	}
	return text, err
}
