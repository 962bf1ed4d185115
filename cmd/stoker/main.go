// Stoker routes LLM requests to the engine whose cache already holds their prefix.
package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/alecthomas/kong"

	"github.com/stoker-llm/stoker/internal/route"
)

// A command's Run method may ask for a context.Context, which ends on SIGINT
// or SIGTERM, and a *slog.Logger, which writes to standard error.
type cli struct {
	LogLevel slog.Level `default:"info" placeholder:"LEVEL" help:"Least severe messages to log: debug, info, warn or error."`

	Serve    serveCommand    `cmd:"" help:"Route OpenAI requests to the engines that will answer soonest."`
	Mock     mockCommand     `cmd:"" help:"Run simulated engines that speak the protocols of vLLM."`
	Demo     demoCommand     `cmd:"" help:"Compare round-robin with cache-aware routing on simulated engines, then keep serving."`
	Agent    agentCommand    `cmd:"" help:"Run beside an engine, and report it to the routers on a bus."`
	Sim      simCommand      `cmd:"" help:"Replay a trace through the router in virtual time, against simulated engines."`
	Bench    benchCommand    `cmd:"" help:"Replay a trace against a live OpenAI-compatible endpoint."`
	Store    storeCommand    `cmd:"" help:"Keep the blocks that engines evict, in host memory and on disk."`
	Ctl      ctlCommand      `cmd:"" help:"Inspect or change a running router or store."`
	Tokenize tokenizeCommand `cmd:"" help:"Print the token ids that an engine would make of each request on standard input."`
}

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "stoker:", strings.ReplaceAll(err.Error(), "\n", "; "))
		os.Exit(1)
	}
}

func newParser(root *cli) (*kong.Kong, error) {
	return kong.New(root,
		kong.Name("stoker"),
		kong.Description("A KV-cache-aware router for fleets of LLM engines."),
		kong.Vars{"policies": strings.Join(route.Policies(), ",")},
		kong.DefaultEnvars("STOKER"))
}

func run(args []string) error {
	var root cli
	parser, err := newParser(&root)
	if err != nil {
		return err
	}
	if len(args) == 0 {
		args = []string{"--help"}
	}
	command, err := parser.Parse(args)
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // A second signal ends the process at once.
	command.BindTo(ctx, (*context.Context)(nil))
	return command.Run(slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: root.LogLevel})))
}
