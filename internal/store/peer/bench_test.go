package peer

import (
	"io"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/stoker-llm/stoker/kv"
)

const benchBytes = 256 << 20

func cpuTime() time.Duration {
	var usage syscall.Rusage
	must(0, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// measure reports the bandwidth of a copy, and the processor time of both its ends.
func measure(b *testing.B, once func()) {
	once() // The first touch of each page is not the transfer's cost.
	b.SetBytes(benchBytes)
	before := cpuTime()
	for b.Loop() {
		once()
	}
	b.ReportMetric((cpuTime()-before).Seconds()/(float64(b.N)*benchBytes/1e9), "cpu-s/GB")
}

func BenchmarkFetch(b *testing.B) {
	run := func(name string, blockBytes int, config Config) {
		b.Run(name, func(b *testing.B) {
			config.Heartbeat, config.ProbeBytes = defaultHeartbeat, maxProbe
			with, prompt := setup{Config: config, blockBytes: blockBytes, hostBlocks: benchBytes / blockBytes}, strings.Repeat("a", benchBytes/blockBytes)
			source := start(b, with)
			sink := start(b, with, source.address)
			source.put(prompt)
			sink.awaitUp(source)
			hint := hintFor(source.store.ID(), prompt, time.Minute)
			_, keys := blocksOf(prompt)
			measure(b, func() {
				sink.Fetch(sink.space(), hint, time.Now().Add(time.Minute))
				if wait := sink.session.Await(keys, 0, time.Second); wait != nil {
					wait.Wait(b.Context())
				}
				equal(b, "blocks", sink.store.Holds(sink.space(), keys), len(keys))
				ok(b, sink.store.Reset(b.Context(), kv.Host))
			})
		})
	}
	for _, size := range []int{16 << 10, 256 << 10, 2 << 20, 32 << 20} {
		run(humanize.IBytes(uint64(size)), size, Config{})
	}
	run("TLS", 2<<20, Config{TLS: true})
}

func BenchmarkPlainCopy(b *testing.B) {
	port := listen()
	defer port.Close()
	sender, receiver := must(net.Dial("tcp", port.Addr().String())), must(port.Accept())
	defer sender.Close()
	defer receiver.Close()
	memory := must(syscall.Mmap(-1, 0, 2*benchBytes, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED|syscall.MAP_ANON))
	defer func() { ok(b, syscall.Munmap(memory)) }()
	from, to := memory[:benchBytes], memory[benchBytes:]
	copy(from, contents([16]byte{1}, benchBytes))
	measure(b, func() {
		go func() { must(sender.Write(from)) }()
		must(io.ReadFull(receiver, to))
	})
}
