package main

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

type mockCommand struct {
	Listen        string        `default:"127.0.0.1:8000" help:"Address of the first engine; the others take the next ports. With port 0, each takes a free one."`
	Count         int           `default:"1" help:"Number of engines."`
	Model         string        `default:"stoker-mock" help:"Model name to serve."`
	Tokenizer     string        `placeholder:"NAME_OR_DIR" help:"Hugging Face name or folder of the tokenizer and chat template. The default is built in."`
	Adapter       []string      `placeholder:"NAME" help:"LoRA adapter to serve too (repeatable)."`
	APIKey        string        `name:"api-key" env:"STOKER_MOCK_API_KEY" placeholder:"KEY" help:"Require this key on the routes under /v1."`
	BlockSize     int           `default:"64" help:"Tokens in a KV block."`
	CacheTokens   tokenCount    `default:"1Mi" help:"Size of each rank's KV cache, such as 500k."`
	MaxContext    int           `placeholder:"TOKENS" help:"Longest prompt plus output (262144, or the cache if that is smaller)."`
	Ranks         int           `default:"1" help:"Data-parallel ranks in each engine."`
	Profile       string        `default:"reference" placeholder:"NAME_OR_FILE" help:"Timing: reference, dynamo-mocker, or a file from a router's GET /profile. The model, workers and sizes in a file replace the defaults of other flags."`
	Speedup       float64       `default:"1" help:"Run this many times faster than the profile; 0 means no delay at all."`
	Coalesce      time.Duration `default:"5ms" help:"Least time between two writes in the middle of a stream. More saves CPU."`
	Events        bool          `default:"true" negatable:"" help:"Publish KV events over ZMQ."`
	Replay        bool          `default:"true" negatable:"" help:"Offer a replay socket for missed events."`
	EventsPort    int           `placeholder:"PORT" help:"First of the consecutive ports for events, one for each rank. The default is free ports."`
	ReplayPort    int           `placeholder:"PORT" help:"First of the consecutive ports for replay, one for each rank. The default is free ports."`
	EventLag      time.Duration `help:"Delay every event by this long."`
	PrefixCaching bool          `default:"true" negatable:"" help:"Reuse the blocks of earlier prompts."`
	SilentRank    []int         `placeholder:"RANK" help:"Rank that publishes nothing on its event socket (repeatable)."`
	Linger        time.Duration `help:"After SIGTERM, close the port but leave streams open and silent for this long, as vLLM does."`

	Host  hostFlags      `embed:""`
	Split mockSplitFlags `embed:""`

	given chosenFlags
}

func (c *mockCommand) Run(ctx context.Context, log *slog.Logger) error {
	fleet, err := openHardware(c.Profile)
	if err != nil {
		return err
	}
	c.adopt(&fleet)
	host, portText, err := net.SplitHostPort(c.Listen)
	port, portErr := strconv.ParseUint(portText, 10, 16)
	switch {
	case err != nil || portErr != nil:
		return fmt.Errorf("--listen %q is not HOST:PORT", c.Listen)
	case c.Count < 1 || c.Count > 1024:
		return fmt.Errorf("--count must be from 1 to 1024, not %d", c.Count)
	case min(c.BlockSize, c.Ranks) < 1:
		return fmt.Errorf("--block-size and --ranks must be at least 1, not %d and %d", c.BlockSize, c.Ranks)
	}
	if err := c.Host.check(); err != nil {
		return err
	}
	config := mock.Config{
		Model: c.Model, Tokenizer: cmp.Or(c.Tokenizer, builtin.Model), Adapters: c.Adapter, APIKey: c.APIKey,
		Profile: fleet.typical, BlockSize: c.BlockSize, CacheTokens: int(c.CacheTokens), MaxContext: c.MaxContext, Ranks: c.Ranks,
		HostTokens: int(c.Host.HostTokens), Eviction: c.Host.Eviction, HostSpeed: float64(c.Host.HostSpeed),
		Speedup: c.Speedup, NoDelay: c.Speedup == 0, Coalesce: c.Coalesce,
		NoEvents: !c.Events, NoReplay: !c.Replay, EventLag: c.EventLag, NoPrefixCache: !c.PrefixCaching, SilentRanks: c.SilentRank,
	}
	config.Codec, err = prompt.Load(ctx, config.Tokenizer)
	if err != nil {
		return fmt.Errorf("--tokenizer: %w", err)
	}
	if err := c.Split.apply(&config, c.Count, float64(c.Host.LinkSpeed)); err != nil {
		return err
	}

	var sockets string
	if c.Host.ShareCache || c.Host.DiskTokens > 0 {
		config.Network = mock.NewNetwork(c.Host.sharedSpeed(), cmp.Or(c.Speedup, 1))
		config.DiskTokens, config.DiskSpeed = int(c.Host.DiskTokens), float64(c.Host.DiskSpeed)
		if sockets, err = os.MkdirTemp("", "stoker-mock-"); err != nil {
			return err
		}
		defer os.RemoveAll(sockets)
	}
	var engines []*mock.Server
	ranks := 0
	for i := range c.Count {
		config.Listen = net.JoinHostPort(host, strconv.Itoa(nthPort(int(port), i)))
		config.StoreSocket, config.Role = filepath.Join(sockets, strconv.Itoa(i)+".sock"), c.Split.role(i)
		c.fit(&config, &fleet, i)
		config.Events, config.Replay = endpoints(c.EventsPort, ranks, config.Ranks), endpoints(c.ReplayPort, ranks, config.Ranks)
		ranks += config.Ranks
		engine, err := mock.Start(config)
		if err != nil {
			return err
		}
		defer engine.Close()
		engines, config.Codec = append(engines, engine), engine.Config().Codec
	}
	for _, engine := range engines {
		fmt.Println(engine.Spec())
	}
	log.Info("serving simulated engines", "count", c.Count, "model", c.Model, "profile", c.Profile)
	<-ctx.Done()
	if c.Linger > 0 {
		for _, engine := range engines {
			engine.Terminate()
		}
		time.Sleep(c.Linger)
	}
	return nil
}

// endpoints returns the ZMQ endpoints of one engine's ranks.
func endpoints(first, earlierRanks, ranks int) (endpoints []string) {
	for rank := range min(ranks, 1<<16) {
		endpoints = append(endpoints, fmt.Sprintf("tcp://*:%d", nthPort(first, earlierRanks+rank)))
	}
	return endpoints
}

// nthPort counts on from a port, except from 0, which asks for a free one.
func nthPort(first, n int) int {
	if first == 0 {
		return 0
	}
	return first + n
}
