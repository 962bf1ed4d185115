//go:build e2e

package prompt

import (
	"bytes"
	"encoding/json"
	flags "flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

var (
	recording = flags.Bool("record", false, "save the digests of the engines' answers in testdata/records")
	answerDir = flags.String("answers", "", "keep the engines' answers in this `folder`, and reuse them")
	further   = flags.Int("further", 0, "try this many further conversations on each API, in place of the recorded samples")
)

func init() { askEngine = recordOf }

var routes = map[API]string{Chat: "/v1/chat/completions", Completion: "/v1/completions", Responses: "/v1/responses", Messages: "/v1/messages"}

// A job is a line of an oracle's input, and a reply is a line of its output.
type (
	job struct {
		Folder   string            `json:"folder"`
		Flags    []string          `json:"flags"`
		Env      map[string]string `json:"env,omitempty"`
		Requests [][2]string       `json:"requests"`
	}
	reply struct {
		Day     string
		Answers []answer
	}
)

func recordOf(t *testing.T, d *deployment) record {
	if *further > 0 {
		d.samples = slices.DeleteFunc(agentSamples(7, *further), func(s sample) bool { return len(samplesOf(d.samples, s.api)) == 0 })
		d.declined = len(d.samples)
	}
	j := job{Flags: append([]string{}, d.flags...)}
	for _, pair := range [][]string{
		{"--default-chat-template-kwargs", d.rules.Defaults}, {"--tool-call-parser", d.rules.ToolParser}, {"--reasoning-parser", d.rules.ReasoningParser},
	} {
		if pair[1] != "" {
			j.Flags = append(j.Flags, pair...)
		}
	}
	for _, s := range d.samples {
		j.Requests = append(j.Requests, [2]string{routes[s.api], s.body})
	}
	var got reply
	kept := filepath.Join(*answerDir, fmt.Sprintf("%s-%s-%x.json", d.oracle.name, d.name, xxh3.HashString(fmt.Sprint(j, d.config))))
	if data, err := os.ReadFile(kept); err != nil || json.Unmarshal(data, &got) != nil {
		j.Folder, j.Env = d.folder, d.env
		got = d.oracle.ask(t, j)
		if *answerDir != "" {
			writeJSON(t, kept, got)
		}
	}
	var digests, refusals []string
	for _, a := range got.Answers {
		if a.IDs == nil {
			digests, refusals = append(digests, "-"), append(refusals, fmt.Sprintf("%.160s", a.Error))
		} else {
			digests = append(digests, digestOfIDs(a.IDs))
		}
	}
	slices.Sort(refusals)
	for _, refusal := range slices.Compact(refusals) {
		t.Log("refused:", refusal)
	}
	r := record{got.Day, digestOf(d.samples), strings.Join(digests, " "), got.Answers}
	if *recording && *further == 0 {
		writeJSON(t, d.recordPath(), r)
	}
	return r
}

func writeJSON(t *testing.T, path string, v any) {
	check(t, os.MkdirAll(filepath.Dir(path), 0o750))
	check(t, os.WriteFile(path, append(must(json.Marshal(v)), '\n'), 0o600))
}

// A process runs an oracle's script. Its imports are slow, so it serves every test, and ends with its input.
type process struct {
	in  *json.Encoder
	out *json.Decoder
	log string
}

var (
	processes = map[string]*process{}
	asking    sync.Mutex
	// oracleEnv is read before any test sets a variable, which would outlive that test in a process.
	oracleEnv = append(os.Environ(), "HF_HUB_OFFLINE=1")
)

func (o oracle) start(t *testing.T) *process {
	command := exec.Command(testenv.Installed(t, o.environment, "bin", "python"), filepath.Join("testdata", o.script))
	command.Env = oracleEnv
	log := must(os.CreateTemp("", "oracle-*.log"))
	defer log.Close()
	command.Stderr = log
	p := &process{json.NewEncoder(must(command.StdinPipe())), json.NewDecoder(must(command.StdoutPipe())), log.Name()}
	check(t, command.Start())
	return p
}

func (o oracle) ask(t *testing.T, j job) reply {
	asking.Lock()
	defer asking.Unlock()
	if processes[o.name] == nil {
		processes[o.name] = o.start(t)
	}
	p, got := processes[o.name], reply{Day: time.Now().Format(time.DateOnly)}
	if p.in.Encode(j) != nil || p.out.Decode(&got.Answers) != nil || len(got.Answers) != len(j.Requests) {
		log := bytes.TrimSpace(must(os.ReadFile(p.log)))
		t.Fatalf("%s has failed. The end of %s is:\n%s", o.script, p.log, log[max(len(log)-4000, 0):])
	}
	if got.Day != time.Now().Format(time.DateOnly) {
		t.Skip("the date, which some prompts print, has changed")
	}
	return got
}
