package workload

import (
	"cmp"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/binary"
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
// times, lengths and ids, and no text. The ids are keyed by a random secret that
// is never stored, so nobody can test a guess at a prompt against them.
//
// A Recorder is safe for concurrent use. A nil one records nothing.
type Recorder struct {
	queue            chan record
	mu               sync.RWMutex // held for writing to close queue
	closed           bool
	done             chan struct{}
	err              error // valid after done
	written, dropped atomic.Uint64
}

type record struct {
	arrival       time.Time
	input, output int
	hashes        []kv.LocalHash
	blockSize     int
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
	r := &Recorder{queue: make(chan record, recorderQueue), done: make(chan struct{})}
	go func() {
		defer close(r.done)
		r.err = cmp.Or(r.write(w), w.Close())
	}()
	return r
}

// Record queues one finished request, and never blocks: when 1,024 are already
// waiting for the disk it drops the request and counts it. It keeps hashes, which
// must not change afterwards. They may cover more or less than inputTokens; what
// they leave out shares nothing. A request with no input is ignored.
func (r *Recorder) Record(arrival time.Time, inputTokens, outputTokens int, hashes []kv.LocalHash, blockSize int) {
	if r == nil || inputTokens < 1 {
		return
	}
	r.mu.RLock()
	defer r.mu.RUnlock()
	if !r.closed {
		select {
		case r.queue <- record{arrival, min(inputTokens, maxTokens), min(max(outputTokens, 0), maxTokens), hashes, blockSize}:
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
	encoder := lineEncoder{secret: secret}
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
}

func (e *lineEncoder) append(dst []byte, rec record) []byte {
	group, tokensPerID := 1, mooncakeTokensPerID
	if rec.blockSize < 1 || len(rec.hashes) == 0 {
		rec.hashes = nil
	} else {
		group = idsFor(minRecordedTokensPerID, rec.blockSize)
		tokensPerID = group * rec.blockSize
	}
	micros := rec.arrival.UnixMicro()
	dst = fmt.Appendf(dst, `{"timestamp":%d.%03d,"input_length":%d,"output_length":%d,"tokens_per_id":%d,"hash_ids":[`,
		micros/1000, micros%1000, rec.input, rec.output, tokensPerID)

	// Each block is encrypted together with half of its parent's ciphertext.
	var state [aes.BlockSize]byte
	absorb := func(word uint64) {
		binary.LittleEndian.PutUint64(state[8:], word)
		e.secret.Encrypt(state[:], state[:])
	}
	for i := range idsFor(rec.input, tokensPerID) {
		if end := (i + 1) * group; end <= len(rec.hashes) {
			for _, hash := range rec.hashes[end-group : end] {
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
	return append(dst, "]}\n"...)
}
