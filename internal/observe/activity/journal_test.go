package activity

import (
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"runtime"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/route"
)

// statedBytes is the bound that docs/reference/limits.md gives.
const statedBytes = 70e6

// usual returns a report such as a busy fleet makes.
func usual(random *rand.Rand) *dispatch.Report {
	took, worker := time.Duration(random.Int64N(2e10)), fmt.Sprintf("10.42.%d.17:8000", random.IntN(32))
	r, tokens := report(200, took/10), random.IntN(50_000)
	r.ID, r.Route, r.Model = fmt.Sprintf("%016x%016x", random.Uint64(), random.Uint64()), "POST /v1/chat/completions", "Qwen/Qwen3-235B-A22B-Instruct"
	r.Key, r.Tenant, r.Ended, r.CachedTokens, r.OutputTokens = "search", "search", r.Arrived.Add(took), tokens/2, random.IntN(2000)
	r.Reservation = &route.Reservation{Candidates: 32, Occupancy: random.IntN(40), PromptTokens: tokens, ConfirmedTokens: tokens / 2, PredictedTokens: tokens / 2, HeldTokens: tokens / 2}
	r.Tries[0] = dispatch.Try{Worker: worker, Began: time.Duration(random.Int64N(1e6)), Ended: took, Result: dispatch.Served}
	return r
}

// worst returns a report in which every name and number is as long as can be.
func worst(name func(length int) string) *dispatch.Report {
	const most = math.MaxInt
	r := report(502, math.MaxInt64/2)
	r.ID, r.Route, r.Model, r.Refusal, r.Placed = name(MaxID), name(300), name(5000), name(300), r.Ended
	r.Origin = dispatch.Origin{Key: name(300), Tenant: name(300), Class: name(300), Alias: name(300)}
	r.Attempts, r.Retries, r.Migrations, r.CachedTokens, r.OutputTokens, r.Tries = most, most, most, most, most, nil
	r.Reservation = &route.Reservation{TransferTokens: most, Prefill: &route.Reservation{
		Candidates: most, Occupancy: most, PromptTokens: most, ConfirmedTokens: most, PredictedTokens: most, HeldTokens: most, ElsewhereTokens: most,
		FetchedTokens: most, FetchedFrom: name(255), Barred: route.Barred{Worker: name(255), Tokens: most},
	}}
	for range dispatch.MaxTries {
		r.Tries = append(r.Tries, dispatch.Try{
			Worker: name(255), Prefiller: name(255), Rank: math.MaxUint32, PrefillerRank: math.MaxUint32,
			Began: most, Ended: most, Result: dispatch.Failed, Fault: dispatch.Hopeless, Status: most,
		})
	}
	return r
}

func heap() int {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestARecordIsBoundedAndKeepsItsID(t *testing.T) {
	r := worst(func(n int) string { return strings.Repeat("é", n/2) })
	d, back := decide(r), decision{}
	record := d.encode(nil)
	back.decode(record)
	if len(record) > maxRecord || back.id != r.ID || !strings.HasSuffix(back.model, ellipsis) || !utf8.ValidString(back.model) || len(back.tries()) != dispatch.MaxTries {
		t.Errorf("%d bytes hold %+v", len(record), back)
	}
	d = decide(usual(rand.New(rand.NewPCG(1, 1))))
	d.model, d.tried[0].Worker, back = strings.Repeat("m", 200), strings.Repeat("w", 255), decision{}
	if rest := back.decode(d.encode(nil)); len(rest) > 0 || !reflect.DeepEqual(back, d) {
		t.Errorf("%+v came back as\n%+v", d, back)
	}
}

// No report makes a longer record than maxRecord, and none is harder to compress than these.
func TestTheJournalStaysWithinItsStatedMemory(t *testing.T) {
	noise, record := rand.NewChaCha8([32]byte{}), make([]byte, maxRecord)
	before, j := heap(), &journal{keep: Kept}
	for i := range Kept + 20*pageRecords - 1 {
		if i < pageRecords { // Pages are compressed apart, so they may be alike.
			_, _ = noise.Read(record)
		} else {
			record = j.open.records[:cap(j.open.records)][i%pageRecords*maxRecord:][:maxRecord]
		}
		j.add(0, record)
	}
	used := heap() - before
	if t.Logf("%d bytes", used); used > statedBytes || used < Kept*maxRecord {
		t.Errorf("the journal holds %d bytes", used)
	}
	runtime.KeepAlive(j)
}

func TestTheLatestRequestsAreFoundAndEarlierOnesForgotten(t *testing.T) {
	const keep, sent = 1000, 3*1024 + 1
	l := new(router).watch(t)
	l.all.keep = keep
	r := report(200, time.Second)
	for i := range sent {
		r.ID, r.OutputTokens = fmt.Sprint("id-", i), i
		if i%10 == 0 {
			r.ID = "reused"
		}
		l.Observe(r)
	}
	for _, i := range []int{sent - keep, sent - 300, sent - 2, sent - 1} {
		if got := l.Find(fmt.Sprint("id-", i), nil); len(got.Latest) != 1 || got.Latest[0].OutputTokens != i || got.More || got.Troubled != nil {
			t.Errorf("request %d is %+v", i, got)
		}
	}
	if got := l.Find("id-1", nil).Latest; got == nil || len(got) > 0 {
		t.Errorf("the first is still known as %+v", got)
	}
	reused := l.Find("reused", nil)
	if len(reused.Latest) != mostShown || !reused.More {
		t.Fatalf("a reused id gives %d, and more is %v", len(reused.Latest), reused.More)
	}
	for i, d := range reused.Latest {
		if d.OutputTokens != sent/10*10-10*i {
			t.Errorf("use %d from the end is request %d", i, d.OutputTokens)
		}
	}
}

func fill(b *testing.B) (*Log, []*dispatch.Report) {
	random, reports := rand.New(rand.NewPCG(1, 1)), make([]*dispatch.Report, 4*pageRecords)
	for i := range reports {
		reports[i] = usual(random)
	}
	return new(router).watch(b), reports
}

func BenchmarkObserve(b *testing.B) {
	l, reports := fill(b)
	before := heap()
	for i := 0; b.Loop(); i++ {
		l.Observe(reports[i%len(reports)])
	}
	b.ReportMetric(float64(heap()-before)/1e6, "MB-held")
	runtime.KeepAlive(reports)
}

func BenchmarkFind(b *testing.B) {
	l, reports := fill(b)
	l.Observe(reports[0])
	for i := range Kept - 1 {
		l.Observe(reports[1+i%(len(reports)-1)])
	}
	for b.Loop() {
		if len(l.Find(reports[0].ID, nil).Latest) != 1 {
			b.Fatal("the oldest was not found")
		}
	}
}
