// Package mock serves the engine model of package model, in wall time,
// behind vLLM's HTTP, metrics and ZMQ protocols. For tests it can pass for other engines.
package mock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

const (
	defaultMaxContext = 1 << 18
	maxRanks          = 64
	maxSpeedup        = 1000 // virtual time then overflows after 100 days
	// These are vLLM's kv_lease_duration, and SGLang's timeout for the other half of a request.
	defaultLease, defaultRoomTimeout = 30 * time.Second, 5 * time.Minute
)

// Config describes a mock engine. Zero values are defaults.
type Config struct {
	// Listen is the HTTP address: a free port on 127.0.0.1 by default.
	Listen string
	// Engine is what the mock passes for, and Version its release. Each default is that of the real one that was studied.
	Engine  Engine
	Version string
	// Model is the served name, builtin.Model by default.
	Model string
	// Codec turns requests into tokens. Tokenizer says where it came from, and is
	// reported as the model's root so that a router can load it too. A nil Codec
	// is loaded from Tokenizer, whose default is builtin.Model.
	Codec     *prompt.Codec
	Tokenizer string
	// TokenizeCodec, if set, is what /tokenize uses in place of Codec, as vLLM's skips gpt-oss's own format.
	TokenizeCodec *prompt.Codec
	// NoRender leaves out the render routes, as vLLM does without --enable-scale-out.
	NoRender bool
	// IgnoreContinue closes the last message in spite of continue_final_message, as vLLM's encoder for DeepSeek does.
	IgnoreContinue bool
	// IgnorePromptIDs renders a chat's messages even if it gives its prompt as tokens, as an old engine does.
	IgnorePromptIDs bool
	// TrimReasoning keeps the newlines round reasoning from the client. The engines pass on Qwen3's.
	TrimReasoning bool
	// ImageTokens is how many tokens an image makes beyond the usual 256.
	ImageTokens int
	// Adapters names the LoRA adapters that are loaded at the start.
	Adapters []string
	// APIKey, if set, is required on the routes under /v1.
	APIKey string

	Profile model.Profile
	// BlockSize and CacheTokens, which is for each rank, default as in model.
	BlockSize, CacheTokens int
	// Slots is as in model.
	Slots int
	// HostTokens, Eviction and HostSpeed describe each rank's host tier, as in model.
	HostTokens int
	Eviction   pool.Eviction
	HostSpeed  float64
	// Network makes the host tier of an engine with one rank a store, which routers reach at
	// StoreSocket. It then has no part in the engine's events, and may have a disk tier, as in model.
	Network     *Network
	StoreSocket string
	DiskTokens  int
	DiskSpeed   float64
	// Window, in tokens, gives the model sliding-window layers, and Linear gives it linear ones.
	// States is as in model.
	Window, States int
	Linear         bool
	// MaxContext bounds prompt plus output: 262,144, or the cache if that is smaller.
	MaxContext int
	// Ranks is the number of data-parallel ranks, and FirstRank the number of the first in a larger group.
	Ranks, FirstRank int
	// Hosts stands for the engine's machines, to which its ranks are dealt in order. Their sockets are bound there.
	Hosts []string
	// Processes is how many of SGLang's HTTP processes take turns to answer.
	Processes int
	// ChatTemplate is what SGLang shows as its --chat-template.
	ChatTemplate string
	// SleepAfter is llama.cpp's --sleep-idle-seconds.
	SleepAfter time.Duration
	// Seed sets the engine's own block hashes. It is random by default.
	Seed uint64

	// Role gives vLLM the NIXL connector, with which any role serves either half of a request, or a whole one.
	// It gives SGLang, which has no role Both, its disaggregation mode, with the HTTP port as the bootstrap port.
	Role gauge.Role
	// Push makes the connector NixlPushConnector, and Recompute has a decoder prefill what it fails to load.
	// NoRenewals keeps it from renewing the leases of requests that wait while it is paused.
	Push, Recompute, NoRenewals bool
	// Lease is how long vLLM pins blocks for a decoder, 30 s by default, or how long SGLang waits for
	// a request's other half, 5 minutes by default. It is in wall time.
	Lease time.Duration
	// LinkSpeed is the tokens a second whose blocks a prefiller sends, before the speed-up. With 0 that takes no time.
	LinkSpeed float64
	// HeaderOverrides is SGLang's SGLANG_ENABLE_REQUEST_HEADER_OVERRIDES.
	HeaderOverrides bool
	// OnRead is called on a prefiller before it sends a sequence's blocks. It may block, or close the engine.
	OnRead func()

	// Speedup divides all engine times. It may be below 1.
	Speedup float64
	// NoDelay finishes each request the moment that it arrives.
	NoDelay bool
	// Coalesce is the least wall time between two writes to a stream, other than
	// those of its first and last token: 5 ms by default. Each token is still an
	// event of its own.
	Coalesce time.Duration

	// Events and Replay hold a ZMQ endpoint for each rank, and default to free
	// ports. As in vLLM, "tcp://*:PORT" is bound (here on the host of Listen) and
	// any other Events endpoint is connected to.
	Events, Replay     []string
	NoEvents, NoReplay bool
	// ReplayBatches is how many batches can be replayed: 10,000 by default, and
	// never more than 32 MiB of them.
	ReplayBatches int
	// EventLag delays every batch, in wall time.
	EventLag time.Duration
	// LateClear holds AllBlocksCleared back until the next step, as vLLM does.
	LateClear bool

	// NoPrefixCache makes the engine reuse and announce nothing, and say so in its metrics.
	NoPrefixCache bool
	// SilentRanks lists the ranks that have event sockets and publish nothing on them.
	SilentRanks []int

	// OnRequest sees every HTTP request before it is served, on the request's
	// goroutine, so it may block to delay it. It may keep body but not change it.
	OnRequest func(r *http.Request, body []byte)
}

// Stats counts sequences: a request has one for each prompt and choice.
// Embeddings count too; rerank, score and token-counting requests do not.
type Stats struct {
	// Running and Waiting are in the engine now. Served reached their last token,
	// and Aborted lost their client first.
	Running, Waiting, Served, Aborted int
	// PromptTokens and CachedTokens are totals over the sequences that have run.
	PromptTokens, CachedTokens int
	// Batches counts published event batches, and Subscribers who hears them now.
	Batches, Subscribers int
}

// A Server is a running mock engine. Its methods are safe for concurrent use.
type Server struct {
	config    Config
	started   time.Time
	ranks     []*rank
	author    *author
	responses responseStore
	http      *http.Server
	listener  net.Listener
	stop      context.CancelFunc
	tasks     sync.WaitGroup
	// alive ends before anything else does, so that an engine that is closed says no more to its peers.
	alive   context.Context
	die     context.CancelFunc
	peers   *http.Transport
	crashed atomic.Bool

	mu       sync.Mutex
	adapters []adapter
	loads    uint           // of adapters, ever
	turn     int            // the rank that wins the next tie
	live     int            // ranks that have not been scaled away
	answers  int            // of SGLang's page of loads
	worked   time.Time      // when llama.cpp last had something to do
	failing  map[string]int // statuses by path
	trouble  trouble
	linkFree time.Time // when the blocks that are being sent will have gone
}

// Start binds every socket and serves until Close.
func Start(config Config) (_ *Server, err error) {
	if err := config.resolve(); err != nil {
		return nil, err
	}
	s := &Server{config: config, started: time.Now(), worked: time.Now(), live: config.Ranks, failing: map[string]int{}}
	s.author, err = newAuthor(config.Codec.Tokenizer())
	if err != nil {
		return nil, err
	}
	for _, name := range config.Adapters {
		if err := s.loadAdapter(name, name); err != nil {
			return nil, err
		}
	}
	listener, err := net.Listen("tcp", config.Listen)
	if err != nil {
		return nil, err
	}
	s.listener, s.config.Listen = listener, listener.Addr().String()

	var ctx context.Context
	ctx, s.stop = context.WithCancel(context.Background())
	for i := range config.Ranks {
		if err := s.startRank(ctx, i); err != nil {
			s.stop()
			s.tasks.Wait()
			return nil, errors.Join(err, listener.Close())
		}
	}
	s.alive, s.die = context.WithCancel(ctx)
	s.peers = &http.Transport{MaxIdleConnsPerHost: 64}
	s.http = &http.Server{
		Handler: s.routes(), ReadHeaderTimeout: time.Minute,
		ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
	}
	s.tasks.Go(func() { _ = s.http.Serve(listener) }) // It ends only by Close or Terminate.
	return s, nil
}

func (c *Config) resolve() (err error) {
	c.Listen, c.Model = cmp.Or(c.Listen, "127.0.0.1:0"), cmp.Or(c.Model, builtin.Model)
	c.Engine = cmp.Or(c.Engine, VLLM)
	c.Version, c.NoEvents = cmp.Or(c.Version, versions[c.Engine]), c.NoEvents || c.Engine == LlamaCpp
	c.BlockSize = cmp.Or(c.BlockSize, model.DefaultBlockSize)
	c.CacheTokens = cmp.Or(c.CacheTokens, model.DefaultCacheTokens)
	capacity := c.CacheTokens / c.BlockSize * c.BlockSize
	c.MaxContext = cmp.Or(c.MaxContext, min(defaultMaxContext, capacity))
	c.Ranks, c.Speedup = cmp.Or(c.Ranks, 1), cmp.Or(c.Speedup, 1)
	c.Coalesce, c.ReplayBatches = cmp.Or(c.Coalesce, 5*time.Millisecond), cmp.Or(c.ReplayBatches, logBatches)
	if c.atOnce() {
		c.Lease, c.NoPrefixCache = cmp.Or(c.Lease, defaultRoomTimeout), c.NoPrefixCache || c.Role == gauge.Decode
	}
	c.Lease = cmp.Or(c.Lease, defaultLease)
	switch {
	case c.Engine == LlamaCpp && c.Role != gauge.NoRole, c.Engine == SGLang && c.Role == gauge.Both:
		return fmt.Errorf("%s has no role %s", c.Engine, c.Role)
	case c.Lease < 0 || c.LinkSpeed != 0 && !(c.LinkSpeed >= 1):
		return fmt.Errorf("a lease is positive and a link carries at least 1 token a second, not %v and %v", c.Lease, c.LinkSpeed)
	case c.Ranks < 1 || c.Ranks > maxRanks:
		return fmt.Errorf("an engine has 1 to %d ranks, not %d", maxRanks, c.Ranks)
	case c.Network != nil && c.Ranks > 1:
		return errors.New("an engine with a shared cache or a disk tier has one rank")
	case slices.ContainsFunc(c.SilentRanks, func(rank int) bool { return rank < 0 || rank >= c.Ranks }):
		return fmt.Errorf("a silent rank is from 0 to %d", c.Ranks-1)
	case !(c.Speedup >= 1e-3 && c.Speedup <= maxSpeedup):
		return fmt.Errorf("a speed-up is from 0.001 to %d, not %v", maxSpeedup, c.Speedup)
	case capacity > 0 && (c.MaxContext < 1 || c.MaxContext > capacity):
		return fmt.Errorf("the context must be from 1 to the cache's %d tokens, not %d", capacity, c.MaxContext)
	}
	for _, endpoints := range []*[]string{&c.Events, &c.Replay} {
		if *endpoints = slices.Clone(*endpoints); len(*endpoints) == 0 {
			*endpoints = slices.Repeat([]string{"tcp://*:0"}, c.Ranks)
		} else if len(*endpoints) != c.Ranks {
			return fmt.Errorf("%d event endpoints for %d ranks", len(*endpoints), c.Ranks)
		}
	}
	if c.Codec == nil {
		c.Tokenizer = cmp.Or(c.Tokenizer, builtin.Model)
		c.Codec, err = prompt.Load(context.Background(), c.Tokenizer)
		if err == nil && c.Engine == SGLang {
			c.Codec = c.Codec.Under(prompt.Rules{Server: prompt.SGLang, Release: c.Version, ReasoningParser: sglangReasoningParser})
		}
	}
	return err
}

// stateWindow returns how many blocks need a state for a prompt to be resumed after them.
func (c *Config) stateWindow() int {
	if c.Linear {
		return 1
	}
	return (max(c.Window-1, 0) + c.BlockSize - 1) / c.BlockSize
}

func (s *Server) startRank(ctx context.Context, i int) error {
	c := &s.config
	settings := model.Config{
		Profile: c.Profile, BlockSize: c.BlockSize, CacheTokens: c.CacheTokens, Slots: c.Slots,
		HostTokens: c.HostTokens, Eviction: c.Eviction, HostSpeed: c.HostSpeed, StateWindow: c.stateWindow(), States: c.States,
		Source: kv.Source{Rank: uint32(i)}, Seed: cmp.Or(c.Seed, rand.Uint64()),
	}
	if c.Network != nil {
		settings.Network, settings.StoreID, settings.DiskTokens, settings.DiskSpeed = &c.Network.model, fmt.Sprintf("%016x", rand.Uint64()), c.DiskTokens, c.DiskSpeed
	}
	engine, err := model.New(settings)
	if err != nil {
		return err
	}
	r := newRank(c, i, engine)
	s.ranks = append(s.ranks, r)
	if !c.NoEvents {
		r.log = newEventLog(c.EventLag, c.ReplayBatches)
	}
	if c.Network != nil {
		err = s.startStore(ctx, r)
	}
	if err != nil || c.NoEvents {
		return err
	}
	host, _, _ := net.SplitHostPort(c.Listen) // It came from a listener.
	if len(c.Hosts) > 0 {
		host = c.Hosts[i*len(c.Hosts)/c.Ranks]
	}
	sockets := sockets{ctx: ctx, tasks: &s.tasks, host: host, log: r.log}
	c.Events[i], err = sockets.publish(c.Events[i])
	if err != nil || c.NoReplay {
		return err
	}
	c.Replay[i], err = sockets.replay(c.Replay[i])
	return err
}

// URL returns the engine's base URL, such as http://127.0.0.1:8000.
func (s *Server) URL() string { return "http://" + s.config.Listen }

// Spec returns what to give a router as --worker. SGLang states its own role.
func (s *Server) Spec() string {
	spec := s.URL()
	if s.config.Network != nil {
		spec += ",store=" + s.config.StoreSocket
	}
	if s.config.Role != gauge.NoRole && s.config.Engine != SGLang {
		spec += ",role=" + s.config.Role.String()
	}
	return spec
}

// Config returns the settings in force, with defaults and chosen ports filled in.
func (s *Server) Config() Config { return s.config }

// Close stops the engine as a crash would: every connection is cut at once. It
// may be called more than once.
func (s *Server) Close() {
	s.die()
	_ = s.http.Close() // Only a listener that is closed already can fail.
	s.stop()
	s.Pause()
	s.peers.CloseIdleConnections()
	for _, r := range s.ranks {
		r.unpinAll(new(int))
	}
	s.tasks.Wait()
}

// Terminate does what the engine does between SIGTERM and its exit, for which Close stands. vLLM closes
// its port, and leaves its streams open and silent. SGLang fails its health checks, and finishes its streams.
func (s *Server) Terminate() {
	if s.config.Engine == SGLang {
		s.Fail("/health", http.StatusServiceUnavailable)
		return
	}
	s.Pause()
	s.http.SetKeepAlivesEnabled(false)
	_ = s.listener.Close() // It may be closed already.
}

// Restart closes the engine and starts another on the same addresses, with an
// empty cache and event numbers that start again. Give it ports from package
// freeport, since one that the system chose may go to another socket in between.
func (s *Server) Restart() (*Server, error) {
	s.Close()
	return Start(s.config)
}

// Pause stops the engine's clock until Resume. Requests are still accepted, and
// every route that needs no engine step still answers.
func (s *Server) Pause() {
	for _, r := range s.ranks {
		r.setPaused(true)
	}
}

// Resume undoes Pause.
func (s *Server) Resume() {
	for _, r := range s.ranks {
		r.setPaused(false)
	}
}

// DropEvents keeps each rank's next n batches from subscribers. They can still
// be replayed.
func (s *Server) DropEvents(n int) {
	for _, r := range s.ranks {
		if r.log != nil {
			r.log.drop(n)
		}
	}
}

// Fail makes a path, with or without a last slash, answer with a status. A status of 0 mends it.
func (s *Server) Fail(path string, status int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failing[path] = status
}

// Scale leaves the engine its first ranks, from 1 to as many as it was started with. As in vLLM, the metrics go on naming all.
func (s *Server) Scale(ranks int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.live = min(max(ranks, 1), len(s.ranks))
}

func (s *Server) liveRanks() []*rank {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ranks[:s.live]
}

// PublishRaw has each rank publish a payload as its next batch.
func (s *Server) PublishRaw(payload []byte) {
	for _, r := range s.ranks {
		if r.log != nil {
			r.log.add(payload)
		}
	}
}

// Stats returns the sum of every rank's counts.
func (s *Server) Stats() Stats {
	var sum Stats
	for _, r := range s.ranks {
		r.addStats(&sum)
	}
	return sum
}

// RankStats returns one rank's counts.
func (s *Server) RankStats(rank int) Stats {
	var stats Stats
	s.ranks[rank].addStats(&stats)
	return stats
}
