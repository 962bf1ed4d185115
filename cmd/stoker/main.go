// Stoker routes LLM requests to the engine whose cache already holds their prefix.
package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/alecthomas/kong"
)

// A command's Run method may ask for a context.Context, which ends on SIGINT
// or SIGTERM, and a *slog.Logger, which writes to standard error.
type cli struct {
	Version   versionFlag `env:"-" help:"Print the version."`
	Config    string      `placeholder:"FILE" help:"YAML file of flags. The command line and variables win over it."`
	LogLevel  slog.Level  `default:"info" placeholder:"LEVEL" help:"Least severe messages to log: debug, info, warn or error."`
	LogFormat string      `default:"text" enum:"text,json" help:"Form of the log on standard error: text or json."`

	configured origins

	Serve    serveCommand    `cmd:"" help:"Route OpenAI requests to the engines that will answer soonest."`
	Mock     mockCommand     `cmd:"" help:"Run simulated engines that speak the protocols of vLLM."`
	Demo     demoCommand     `cmd:"" help:"Compare round-robin with cache-aware routing on simulated engines, then keep serving."`
	Agent    agentCommand    `cmd:"" help:"Run beside an engine, and report it to the routers on a bus."`
	Sim      simCommand      `cmd:"" help:"Replay a trace through the router in virtual time, against simulated engines."`
	Bench    benchCommand    `cmd:"" help:"Replay a trace against a live OpenAI-compatible endpoint."`
	Store    storeCommand    `cmd:"" help:"Keep the blocks that engines evict, in host memory and on disk."`
	Ctl      ctlCommand      `cmd:"" help:"Inspect or change a running router or store."`
	Tokenize tokenizeCommand `cmd:"" help:"Print the token ids that an engine would make of each request on standard input."`

	Completion completionCommand `cmd:"" help:"Print a script that completes commands and flags in a shell."`
	Complete   completeCommand   `cmd:"" name:"__complete" hidden:"" passthrough:""`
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
		flagVariables(),
		kong.DefaultEnvars("STOKER"),
		kong.PostBuild(groupFlags),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, NoExpandSubcommands: true, FlagsLast: true, WrapUpperBound: 120}),
		kong.Help(printHelp))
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
	return root.configured.locate(command.Run(root.logger(os.Stderr)))
}

func (c *cli) logger(w io.Writer) *slog.Logger {
	if c.LogFormat == "json" {
		return slog.New(slog.NewJSONHandler(w, &slog.HandlerOptions{Level: c.LogLevel, ReplaceAttr: readableAttr}))
	}
	return slog.New(slog.NewTextHandler(w, &slog.HandlerOptions{Level: c.LogLevel}))
}

// readableAttr makes JSON say what text does, such as "1.5s" for a duration and not its nanoseconds.
func readableAttr(_ []string, attr slog.Attr) slog.Attr {
	if kind := attr.Value.Kind(); kind == slog.KindDuration || kind == slog.KindAny {
		if text, ok := attr.Value.Any().(fmt.Stringer); ok {
			attr.Value = slog.StringValue(text.String())
		}
	}
	return attr
}
