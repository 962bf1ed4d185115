package prompt

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

var benchModels = []model{{"qwen3", ""}, {"llama3", "llama3_1"}}

// corpus returns 16 MB of Go's own source: code, with English in its comments.
func corpus(b *testing.B) string {
	const size = 16 << 20
	var text []byte
	root := filepath.Join(strings.TrimSpace(string(must(exec.Command("go", "env", "GOROOT").Output()))), "src")
	for _, dir := range []string{"net", "go", "encoding", "os", "text", "database", "runtime"} {
		check(b, filepath.WalkDir(filepath.Join(root, dir), func(path string, _ fs.DirEntry, err error) error {
			if strings.HasSuffix(path, ".go") && !strings.HasSuffix(path, "_test.go") && len(text) < size {
				text = append(text, must(os.ReadFile(path))...)
			}
			return err
		}))
	}
	return string(text)
}

// A talker writes messages as Python's clients do, without escaping HTML.
type talker struct {
	corpus string
	random *rand.Rand
}

func (t talker) text(size int) string {
	return fmt.Sprint(t.random.Uint32(), strings.ToValidUTF8(t.corpus[t.random.IntN(len(t.corpus)-size):][:size], ""))
}

func (t talker) message(role string, size int) []byte {
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(struct { // Strings always encode.
		Role    string `json:"role"`
		Content string `json:"content"`
	}{role, t.text(size)})
	return bytes.TrimSpace(out.Bytes())
}

func (t talker) turn(size int) []byte {
	return fmt.Appendf(nil, ",%s,%s", t.message("assistant", size), t.message("user", size))
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // It fails only for bad arguments.
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// timed reports the process's CPU time, the collector's included, for b.N
// calls of step. Prepare runs before each call, and is not counted.
func timed(b *testing.B, prepare func(i int), step func() (tokens int)) {
	var cpu time.Duration
	tokens := 0
	for i := 0; b.Loop(); i++ {
		prepare(i)
		start := cpuTime()
		tokens += step()
		cpu += cpuTime() - start
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(cpu.Microseconds())/float64(b.N), "cpu-µs/op")
	b.ReportMetric(float64(tokens)/float64(b.N), "tokens/op")
}

func blocksOfBody(b *testing.B, h *Hasher, body []byte) int {
	blocks := h.Blocks(b.Context(), must(Parse(Chat, body)), kv.Hasher{BlockSize: 16})
	if blocks.Method != Local {
		b.Fatalf("hashed by %v", blocks.Method)
	}
	return blocks.Tokens
}

// BenchmarkNewChat sets Parse and Blocks on a new chat of about 8,000 tokens
// beside tokenizing as much text.
func BenchmarkNewChat(b *testing.B) {
	const size = 28000
	t := talker{corpus(b), rand.New(rand.NewPCG(1, 1))}
	for _, m := range benchModels {
		codec := must(Load(b.Context(), m.folder(b)))
		var body []byte
		b.Run(m.family+"/tokenize", func(b *testing.B) {
			var tokens []uint32
			timed(b, func(int) { body = []byte(t.text(size)) }, func() int {
				tokens = codec.tokenizer.Append(tokens[:0], body)
				return len(tokens)
			})
		})
		b.Run(m.family+"/blocks", func(b *testing.B) {
			h := localHasher(codec, NewCache(0))
			timed(b, func(int) { body = fmt.Appendf(body[:0], `{"model":"m","messages":[%s]}`, t.message("user", size)) },
				func() int { return blocksOfBody(b, h, body) })
		})
	}
}

// BenchmarkNextTurn adds a turn of about 300 tokens to each of 200
// conversations of about 100,000 in rotation. Use -benchtime 1000x: they grow.
func BenchmarkNextTurn(b *testing.B) {
	const live, size, turnSize = 200, 350_000, 500
	t := talker{corpus(b), rand.New(rand.NewPCG(1, 1))}
	for _, m := range benchModels {
		codec := must(Load(b.Context(), m.folder(b)))
		for _, messages := range []int{20, 100, 400} {
			b.Run(fmt.Sprintf("%s/%d_messages", m.family, messages), func(b *testing.B) {
				cache := NewCache(0)
				h, histories := localHasher(codec, cache), make([][]byte, live)
				var body []byte
				for i := range histories {
					histories[i] = fmt.Appendf(nil, `{"model":"m","messages":[%s`, t.message("user", turnSize))
					for range messages / 2 {
						histories[i] = append(histories[i], t.turn(size/messages)...)
					}
					blocksOfBody(b, h, append(histories[i], "]}"...))
				}
				timed(b, func(i int) {
					histories[i%live] = append(histories[i%live], t.turn(turnSize)...)
					body = append(append(body[:0], histories[i%live]...), "]}"...) // as the proxy reads it into a buffer
				}, func() int { return blocksOfBody(b, h, body) })
				b.ReportMetric(float64(cache.Stats().Bytes)/1e6, "cache-MB")
			})
		}
	}
}

// BenchmarkSize shows how cost grows with a new prompt's length.
func BenchmarkSize(b *testing.B) {
	t := talker{corpus(b), rand.New(rand.NewPCG(1, 1))}
	h := localHasher(must(Load(b.Context(), benchModels[0].folder(b))), NewCache(0))
	for _, size := range []int{35, 35_000, 350_000, 3_500_000} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			var body []byte
			timed(b, func(int) { body = fmt.Appendf(body[:0], `{"model":"m","messages":[%s]}`, t.message("user", size)) },
				func() int { return blocksOfBody(b, h, body) })
		})
	}
}
