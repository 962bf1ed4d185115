package workload

import (
	"cmp"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/binary"
	"encoding/json/jsontext"
	"fmt"
	"io"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

const (
	// recorderQueue bounds the lines that wait for the disk. Further ones are dropped and counted, so no request waits.
	recorderQueue = 1024
	// Smaller blocks are recorded in groups, or a line would outgrow its prompt.
	minRecordedTokensPerID = 16
)

// A Recorder writes live requests as a trace that Read can replay. A line has
// times, lengths, ids and the fleet's sizes, and no text. The ids are keyed by a random secret that
// is never stored, so nobody can test a guess at a prompt against them.
//
// A Recorder is safe for concurrent use. A nil one records nothing.
type Recorder struct {
	queue            chan Served
	mu               sync.RWMutex // held for writing to close queue
	closed           bool
	done             chan struct{}
	err              error // valid after done
	written, dropped atomic.Uint64
}

// A Served is one finished request.
type Served struct {
	Arrival time.Time
	// Model is the base model, whose workers and caches its adapters share.
	Model string
	Fleet
	// CachedTokens is the longest prefix of the prompt that any worker held.
	InputTokens, OutputTokens, CachedTokens int
	// Hashes may cover more or less than InputTokens; what they leave out shares nothing.
	Hashes []kv.LocalHash
}

// OpenRecorder records to the end of a file, which it creates if need be.
func OpenRecorder(path string) (*Recorder, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	return newRecorder(file), nil
}

func newRecorder(w io.WriteCloser) *Recorder {
	r := &Recorder{queue: make(chan Served, recorderQueue), done: make(chan struct{})}
	go func() {
		defer close(r.done)
		r.err = cmp.Or(r.write(w), w.Close())
	}()
	return r
}

// Record queues one finished request, and never blocks: when 1,024 are already
// waiting for the disk it drops the request and counts it. It keeps the hashes, which
// must not change afterwards. A request with no input is ignored.
func (r *Recorder) Record(s Served) {
	if r == nil || s.InputTokens < 1 {
		return
	}
	s.InputTokens, s.OutputTokens = min(s.InputTokens, maxTokens), min(max(s.OutputTokens, 0), maxTokens)
	s.CachedTokens = min(max(s.CachedTokens, 0), s.InputTokens)
	r.mu.RLock()
	defer r.mu.RUnlock()
	if !r.closed {
		select {
		case r.queue <- s:
			return
		default:
		}
	}
	r.dropped.Add(1)
}

// Counts returns how many requests were written, and how many were lost to a
// full queue or a failed write.
func (r *Recorder) Counts() (written, dropped uint64) {
	if r == nil {
		return 0, 0
	}
	return r.written.Load(), r.dropped.Load()
}

// Close writes what is queued, closes the file and returns the first error.
func (r *Recorder) Close() error {
	if r == nil {
		return nil
	}
	r.mu.Lock()
	if !r.closed {
		r.closed = true
		close(r.queue)
	}
	r.mu.Unlock()
	<-r.done
	return r.err
}

// write drains the queue. Each write is of whole lines, so that a killed process
// leaves a readable file. After an error it only counts.
func (r *Recorder) write(w io.Writer) (err error) {
	key := make([]byte, 16)
	_, _ = rand.Read(key)           // It never fails.
	secret, _ := aes.NewCipher(key) // Nor does this, with a 16-byte key.
	encoder := lineEncoder{secret: secret, recording: rand.Text()[:8]}
	var lines []byte
	var count uint64
	for rec := range r.queue {
		lines, count = encoder.append(lines, rec), count+1
		if len(r.queue) > 0 && len(lines) < 1<<16 {
			continue
		}
		if err == nil {
			_, err = w.Write(lines)
		}
		if err == nil {
			r.written.Add(count)
		} else {
			r.dropped.Add(count)
		}
		lines, count = lines[:0], 0
	}
	return err
}

type lineEncoder struct {
	secret cipher.Block
	unique uint64
	// recording tells this key's lines from others in one file.
	recording string
}

func (e *lineEncoder) append(dst []byte, rec Served) []byte {
	group, tokensPerID := 1, mooncakeTokensPerID
	if rec.BlockSize < 1 || len(rec.Hashes) == 0 {
		rec.Hashes = nil
	} else {
		group = idsFor(minRecordedTokensPerID, rec.BlockSize)
		tokensPerID = group * rec.BlockSize
	}
	micros := rec.Arrival.UnixMicro()
	dst = fmt.Appendf(dst, `{"timestamp":%d.%03d,"input_length":%d,"output_length":%d,"tokens_per_id":%d,"hash_ids":[`,
		micros/1000, micros%1000, rec.InputTokens, rec.OutputTokens, tokensPerID)

	// Each block is encrypted together with half of its parent's ciphertext.
	var state [aes.BlockSize]byte
	absorb := func(word uint64) {
		binary.LittleEndian.PutUint64(state[8:], word)
		e.secret.Encrypt(state[:], state[:])
	}
	for i := range idsFor(rec.InputTokens, tokensPerID) {
		if end := (i + 1) * group; end <= len(rec.Hashes) {
			for _, hash := range rec.Hashes[end-group : end] {
				absorb(uint64(hash))
			}
		} else {
			e.unique++
			absorb(e.unique)
		}
		if i > 0 {
			dst = append(dst, ',')
		}
		// 53 bits survive tools that read numbers as floats.
		dst = strconv.AppendUint(dst, binary.LittleEndian.Uint64(state[:])>>11, 10)
	}
	dst, _ = jsontext.AppendQuote(append(dst, `],"model":`...), rec.Model) // It mends what is not UTF-8.
	return fmt.Appendf(dst, `,"block_size":%d,"ranks":%d,"cache_tokens":%d,"cached_tokens":%d,"recording":%q}`+"\n",
		rec.BlockSize, rec.Ranks, rec.CacheTokens, rec.CachedTokens, e.recording)
}
