package main

import (
	"fmt"
	"regexp"
	"slices"

	"github.com/alecthomas/kong"
)

type example struct{ purpose, line string }

// examples holds each command's examples, by its path.
var examples = map[string][]example{
	"": {
		{"See what cache-aware routing gains, with no GPU", "stoker demo"},
		{"Put it before two engines", "stoker serve --worker 10.0.0.5:8000 --worker 10.0.0.6:8000"},
	},
	"serve": {
		{"Route to two engines", "stoker serve --worker 10.0.0.5:8000 --worker 10.0.0.6:8000"},
		{"Follow a Kubernetes headless service, and listen on every interface", "stoker serve --listen :8080 --worker dns+http://vllm:8000,events=5557"},
		{"Follow the pods that have a label", "stoker serve --listen :8080 --kube-selector app=vllm"},
		{"Let agents register their engines", "stoker serve --bus-listen 127.0.0.1:4222"},
		{"Take the flags from a file, and log JSON", "stoker serve --config stoker.yaml --log-format json"},
	},
	"mock": {
		{"Run four engines, on ports 8000 to 8003", "stoker mock --count 4"},
		{"Run one with a small cache and no delays", "stoker mock --cache-tokens 64k --speedup 0"},
		{"Run a prefiller and two decoders, and print their specs", "stoker mock --count 3 --prefill-workers 1"},
	},
	"demo": {
		{"Compare, then keep serving", "stoker demo"},
		{"Only print the comparison, as JSON", "stoker demo --exit --json"},
	},
	"agent": {
		{"Report the engine on this machine", "stoker agent --worker 127.0.0.1:8000,advertise=10.0.0.5:8000 --bus nats://10.0.0.2:4222"},
	},
	"sim": {
		{"Compare policies on generated conversations", "stoker sim --workload chat --policy round-robin,dynamo,predictive"},
		{"Find how many workers recorded traffic needs", "stoker sim --trace traffic.jsonl --find workers"},
	},
	"bench": {
		{"Send generated conversations to a router", "stoker bench --url http://127.0.0.1:8080 --workload chat --requests 200"},
		{"Replay recorded traffic at twice its speed", "stoker bench --url http://127.0.0.1:8080 --trace traffic.jsonl --speedup 2 --report run.html"},
	},
	"store": {
		{"Keep blocks in host memory", "stoker store --socket /tmp/stoker.sock --host-size 32GiB"},
		{"Add a disk tier", "stoker store --socket /tmp/stoker.sock --disk-dir /var/cache/stoker --disk-size 500GiB"},
		{"Share blocks with the stores behind one name", "stoker store --socket /tmp/stoker.sock --peer-listen :8083 --peer stores:8083 --peer-secret-file peer.secret"},
		{"Keep reused blocks in a bucket too", "stoker store --socket /tmp/stoker.sock --s3 s3://my-bucket/stoker"},
	},
	"ctl": {
		{"Look at the router on this machine", "stoker ctl status"},
		{"Look at another, as JSON", "stoker ctl --admin 10.0.0.2:8081 --json status"},
	},
	"ctl status": {
		{"List the router's workers", "stoker ctl status"},
		{"Show the store's disk pool", "stoker ctl status disk"},
	},
	"ctl explain": {
		{"Explain a request given in place", `stoker ctl explain '{"messages":[{"role":"user","content":"Hi"}]}'`},
		{"Explain one in a file", "stoker ctl explain request.json"},
	},
	"ctl scale": {
		{"See how many workers each model needs", "stoker ctl scale"},
	},
	"ctl request": {
		{"See what became of a request", "stoker ctl request job-7"},
	},
	"ctl add": {
		{"Add an engine", "stoker ctl add 10.0.0.5:8000"},
	},
	"ctl undrain": {
		{"Put back an engine that was drained", "stoker ctl undrain 10.0.0.5:8000"},
	},
	"ctl drain": {
		{"Take an engine out before it restarts", "stoker ctl drain 10.0.0.5:8000"},
	},
	"ctl reset": {
		{"Empty every pool, as after new weights", "stoker ctl reset all"},
		{"Empty one engine's own cache", "stoker ctl reset device --worker 10.0.0.5:8000"},
	},
	"tokenize": {
		{"Tokenize a file of requests with a model on disk", "stoker tokenize --tokenizer ./model < requests.jsonl"},
	},
	"completion": {
		{"bash", "stoker completion bash > ~/.local/share/bash-completion/completions/stoker"},
		{"zsh, with ~/.zfunc in fpath", "stoker completion zsh > ~/.zfunc/_stoker"},
		{"fish", "stoker completion fish > ~/.config/fish/completions/stoker.fish"},
	},
}

// printHelp adds the command's examples to kong's help. They come last, where a long help leaves them on the screen.
func printHelp(options kong.HelpOptions, command *kong.Context) error {
	if err := kong.DefaultHelpPrinter(options, command); err != nil {
		return err
	}
	path := ""
	if selected := command.Selected(); selected != nil {
		path = selected.Path()
	}
	fmt.Fprint(command.Stdout, "\nExamples:")
	for _, e := range examples[path] {
		fmt.Fprintf(command.Stdout, "\n  # %s\n  %s\n", e.purpose, e.line)
	}
	return nil
}

// A flagGroup is a heading in the help, over the flags whose whole names match a pattern.
type flagGroup struct{ title, pattern string }

var (
	busGroup      = flagGroup{"Bus", "bus|bus-.*|name|store"}
	accessGroup   = flagGroup{"Access", ".*(key|tls|secret).*|.*-ca|(admin|agent)-.*"}
	workloadGroup = flagGroup{"Workload", "trace.*|workload|requests|rate|scale|speedup|seed"}
	resultsGroup  = flagGroup{"Results", "slo-.*|json|report|label|simulated|find|goodput"}
)

// flagGroups holds the headings of the commands that have many flags. A flag
// goes under the first that matches, and with none among the general flags.
var flagGroups = map[string][]flagGroup{
	"serve": {
		{"Ports", "listen|admin"},
		{"Workers", "worker|workers-file|wake-timeout|tokenizer|chat-template-kwargs"},
		{"Kubernetes", "kube-.*|inference-pool"},
		{"Behind a gateway", "picker.*"},
		{"Routing", "policy|disaggregate|predicted-ttl|event-threads|prompt-cache"},
		{"Failures and shutdown", ".*(retr|migrat|hold|shutdown).*|.*-timeout"},
		{"Limits", "max-.*|slo-.*"},
		{"Logs and traces", "record|access-log|otlp-.*|usage-.*"},
		busGroup,
		accessGroup,
	},
	"mock": {
		{"Model", "model|tokenizer|adapter|max-context"},
		{"Cache", "block-size|cache-tokens|ranks|host-.*|eviction|.*caching"},
		{"Timing", "profile|speedup|coalesce"},
		{"Events", "event.*|replay.*|silent-rank"},
		{"Disaggregation", "prefill-workers|role|split-flow"},
	},
	"sim": {
		workloadGroup,
		{"Disaggregation", "prefill-workers|disaggregate|split-.*"},
		{"Engines", "worker.*|block-size|cache-tokens|profile|host-.*|eviction|event.*|stream"},
		{"Routers", "policy|predicted-ttl|router.*|sharing|shed|max-hold"},
		resultsGroup,
	},
	"bench": {workloadGroup, resultsGroup},
	"store": {{"Tiers", "host-.*|disk-.*|eviction"}, {"Sharing", "peer|peer-.*|s3|drain-grace"}, busGroup, accessGroup},
	"agent": {busGroup, accessGroup},
	"demo":  {accessGroup},
	"ctl":   {busGroup, accessGroup},
}

// groupFlags puts flags under their headings, in the order of flagGroups.
func groupFlags(app *kong.Kong) error {
	for _, command := range app.Model.Children {
		var grouped []*kong.Flag
		for _, group := range flagGroups[command.Name] {
			heading, names := &kong.Group{Key: group.title, Title: group.title + ":"}, regexp.MustCompile("^("+group.pattern+")$")
			for _, flag := range command.Flags {
				if flag.Group == nil && names.MatchString(flag.Name) {
					flag.Group, grouped = heading, append(grouped, flag)
				}
			}
		}
		command.Flags = append(slices.DeleteFunc(command.Flags, func(flag *kong.Flag) bool { return slices.Contains(grouped, flag) }), grouped...)
	}
	return nil
}
