package prompt

import (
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

var benchModels = []testModel{{"qwen3", ""}, {"llama3", "llama3_1"}, gptOSS, deepSeekV4Model}

// corpus returns up to 16 MB of Go's own source: code, with English in its comments.
func corpus(b *testing.B) string {
	const size = 16 << 20
	var text []byte
	root := filepath.Join(strings.TrimSpace(string(must(exec.Command("go", "env", "GOROOT").Output()))), "src")
	for _, dir := range []string{"net", "go", "encoding", "os", "text", "database", "runtime"} {
		check(b, filepath.WalkDir(filepath.Join(root, dir), func(path string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() && strings.HasSuffix(path, ".go") && !strings.HasSuffix(path, "_test.go") && len(text) < size {
				text = append(text, must(os.ReadFile(path))...)
			}
			return err
		}))
	}
	return string(text)
}

// A talker writes a conversation's messages.
type talker struct {
	corpus     string
	random     *rand.Rand
	escapeHTML bool // as Go's clients do, and Python's and JavaScript's do not
	agent      bool // it calls tools
}

func newTalker(b *testing.B) talker {
	return talker{corpus: corpus(b), random: rand.New(rand.NewPCG(1, 1))}
}

func (t talker) text(size int) string {
	return fmt.Sprint(t.random.Uint32(), strings.ToValidUTF8(t.corpus[t.random.IntN(len(t.corpus)-size):][:size], ""))
}

func (t talker) quote(text string) string {
	var out strings.Builder
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(t.escapeHTML)
	_ = encoder.Encode(text) // A string always encodes.
	return strings.TrimSpace(out.String())
}

func (t talker) message(role string, size int) string {
	return `{"role":"` + role + `","content":` + t.quote(t.text(size)) + `}`
}

// opening starts a request, and leaves its list of messages open.
func (t talker) opening(size int) []byte {
	var tools []string
	for i := 0; t.agent && i < 20; i++ {
		tools = append(tools, fmt.Sprintf(`{"type":"function","function":{"name":"f%d","description":%s,"parameters":%s}}`, i, t.quote(t.text(600)), schema))
	}
	return fmt.Appendf(nil, `{"model":"m","tools":[%s],"messages":[%s`, strings.Join(tools, ","), t.message("user", size))
}

// turn returns two messages of about twice size in all. An agent's call has a tenth of that.
func (t talker) turn(size int) string {
	if !t.agent {
		return "," + t.message("assistant", size) + "," + t.message("user", size)
	}
	arguments := t.quote(`{"z":` + t.quote(t.text(size/5)) + `,"a":1}`)
	return `,{"role":"assistant","content":"","tool_calls":[{"id":"1","type":"function","function":{"name":"f0","arguments":` + arguments + `}}]},` + t.message("tool", size*9/5)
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
	t := newTalker(b)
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
	t := newTalker(b)
	for _, m := range benchModels {
		codec := must(Load(b.Context(), m.folder(b)))
		for _, c := range []struct {
			kind     string
			messages int
		}{{"chat", 20}, {"chat", 100}, {"chat", 400}, {"escaped_html", 100}, {"agent", 100}} {
			b.Run(fmt.Sprintf("%s/%s_%d", m.family, c.kind, c.messages), func(b *testing.B) {
				t.escapeHTML, t.agent = c.kind == "escaped_html", c.kind == "agent"
				cache := NewCache(0)
				h, histories := localHasher(codec, cache), make([][]byte, live)
				var body []byte
				for i := range histories {
					histories[i] = t.opening(turnSize)
					for range c.messages / 2 {
						histories[i] = append(histories[i], t.turn(size/c.messages)...)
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
	t := newTalker(b)
	h := localHasher(must(Load(b.Context(), benchModels[0].folder(b))), NewCache(0))
	for _, size := range []int{35, 35_000, 350_000, 3_500_000} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			var body []byte
			timed(b, func(int) { body = fmt.Appendf(body[:0], `{"model":"m","messages":[%s]}`, t.message("user", size)) },
				func() int { return blocksOfBody(b, h, body) })
		})
	}
}
