// Package profile describes a model's workers as the router has learned them, in a file that the simulator and the mock read.
package profile

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"math"
	"reflect"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/util/spelling"
	"github.com/stoker-llm/stoker/internal/util/textfile"
)

const (
	maxFileBytes = 4 << 20
	maxRanks     = 4096 // In all.
)

// A Profile is the reply of GET /profile. A size is 0 when it is unknown.
type Profile struct {
	// Problem says why there is nothing else.
	Problem   string   `json:"problem,omitzero"`
	Model     string   `json:"model,omitzero"`
	BlockSize int      `json:"block_size,omitzero"`
	Timing    Timing   `json:"timing_ms,omitzero"`
	Workers   []Member `json:"workers,omitzero"`
	// NoEvents says that no worker publishes its cache's changes.
	NoEvents bool `json:"no_events,omitzero"`
	// SplitFlow is vllm or sglang if workers have roles, and TransferSpeed the tokens a second that their pairs move.
	SplitFlow     string `json:"split_flow,omitzero"`
	TransferSpeed int    `json:"transfer_tokens_per_second,omitzero"`
	// Notes say what is unsure or left out.
	Notes []string `json:"notes,omitzero"`
}

// Timing has the milliseconds that a typical worker takes for each of the terms of package speed.
type Timing struct {
	Request      float64 `json:"request"`
	PrefillToken float64 `json:"prefill_token"`
	PrefillPair  float64 `json:"prefill_pair"`
	Step         float64 `json:"step"`
	StepToken    float64 `json:"step_token"`
}

// A Member is one worker. Its sizes are those of each rank, and its paces say how many times longer than a typical one it takes.
type Member struct {
	ID          string  `json:"id,omitzero"`
	Role        string  `json:"role,omitzero"`
	Ranks       int     `json:"ranks"`
	CacheTokens int     `json:"cache_tokens,omitzero"`
	Slots       int     `json:"slots,omitzero"`
	MaxContext  int     `json:"max_context,omitzero"`
	PrefillPace float64 `json:"prefill_pace"`
	DecodePace  float64 `json:"decode_pace"`
}

// Open reads a profile. An error names the path and the cause.
func Open(path string) (*Profile, error) {
	text, err := textfile.Read(path, maxFileBytes)
	if err != nil {
		return nil, err
	}
	p, err := Parse([]byte(text))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return p, nil
}

// Parse reads a profile that someone may have edited. It has at least one worker, whose ranks and paces are 1 if they were left out.
func Parse(text []byte) (*Profile, error) {
	if len(bytes.TrimSpace(text)) == 0 {
		return nil, errors.New("the file is empty; save the reply of the router's GET /profile in it")
	}
	if refusal := cmp.Or(gjson.GetBytes(text, "error.message").Str, gjson.GetBytes(text, "problem").Str); refusal != "" {
		return nil, fmt.Errorf("this is no profile but the router's refusal: %.300q", refusal)
	}
	// Whole numbers come back from some tools as 32.0 or 1e+06, and from templates in quotes.
	whole := json.UnmarshalFunc(func(value []byte, n *int) error {
		var x float64
		if value[0] == '"' && bytes.ContainsRune(value, '.') || json.Unmarshal(bytes.Trim(value, `"`), &x) != nil || x != math.Trunc(x) || math.Abs(x) > 1<<53 {
			return errors.New("not whole")
		}
		*n = int(x)
		return nil
	})
	var p Profile
	if err := json.Unmarshal(text, &p, json.RejectUnknownMembers(true), json.WithUnmarshalers(whole)); err != nil {
		return nil, explain(text, err)
	}
	for i, given := range gjson.GetBytes(text, "workers").Array() {
		w := &p.Workers[i]
		if !given.Get("ranks").Exists() {
			w.Ranks = 1
		}
		if !given.Get("prefill_pace").Exists() {
			w.PrefillPace = 1
		}
		if !given.Get("decode_pace").Exists() {
			w.DecodePace = 1
		}
	}
	return &p, p.check()
}

// explain gives a decoder's error its line, and words that need no knowledge of Go.
func explain(text []byte, err error) error {
	lineAt := func(offset int64) int { return 1 + bytes.Count(text[:min(int(offset), len(text))], []byte("\n")) }
	if bad, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		if errors.Is(err, jsontext.ErrDuplicateName) {
			return fmt.Errorf("line %d: %.64q is given twice", lineAt(bad.ByteOffset), bad.JSONPointer.LastToken())
		}
		return fmt.Errorf("line %d: not the JSON that GET /profile gives: %w", lineAt(bad.ByteOffset), bad.Err)
	}
	bad, ok := errors.AsType[*json.SemanticError](err)
	if !ok {
		return err
	}
	line, key := lineAt(bad.ByteOffset), bad.JSONPointer.LastToken()
	if errors.Is(err, json.ErrUnknownName) {
		var names []string
		for field := range bad.GoType.Fields() {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			names = append(names, name)
		}
		nearest, _ := spelling.Nearest(key, names)
		return fmt.Errorf("line %d: unknown key %.64q; the nearest known one is %s", line, key, nearest)
	}
	want := map[reflect.Kind]string{
		reflect.Int: "a whole number, such as 500000", reflect.Float64: "a number with no quotes and no unit", reflect.String: "text in quotes",
		reflect.Bool: "true or false", reflect.Slice: "a list in [ ]", reflect.Struct: "an object in { }",
	}
	kind := bad.GoType
	if kind.Kind() == reflect.Pointer {
		kind = kind.Elem()
	}
	return fmt.Errorf("line %d: %.64s must be %s", line, cmp.Or(strings.TrimPrefix(string(bad.JSONPointer), "/"), "a profile"), want[kind.Kind()])
}

func (p *Profile) check() error {
	var first error
	within := func(name string, value, least, most float64) {
		if first == nil && (value < least || value > most) {
			first = fmt.Errorf("%s must be from %g to %.0f, not %g", name, least, most, value)
			if value == 0 {
				first = fmt.Errorf("%s is missing or 0; it must be from %g to %.0f", name, least, most)
			}
		}
	}
	within("timing_ms/request", p.Timing.Request, 1e-9, 600_000)
	within("timing_ms/prefill_token", p.Timing.PrefillToken, 1e-9, 10_000)
	within("timing_ms/prefill_pair", p.Timing.PrefillPair, 0, 1)
	within("timing_ms/step", p.Timing.Step, 1e-9, 600_000)
	within("timing_ms/step_token", p.Timing.StepToken, 0, 100)
	within("block_size", float64(p.BlockSize), 0, 1<<20)
	within("transfer_tokens_per_second", float64(p.TransferSpeed), 0, 1<<40)
	within("the number of workers", float64(len(p.Workers)), 1, maxRanks)
	ranks := 0
	for i, w := range p.Workers {
		at := fmt.Sprintf("workers/%d/", i)
		within(at+"ranks", float64(w.Ranks), 1, maxRanks)
		if w.CacheTokens != 0 {
			within(at+"cache_tokens", float64(w.CacheTokens), float64(max(p.BlockSize, 1)), 1<<40)
		}
		within(at+"slots", float64(w.Slots), 0, 1<<20)
		within(at+"max_context", float64(w.MaxContext), 0, 1<<40)
		within(at+"prefill_pace", w.PrefillPace, 1e-3, 1e3)
		within(at+"decode_pace", w.DecodePace, 1e-3, 1e3)
		if _, err := gauge.ParseRole(w.Role); err != nil && w.Role != "" {
			first = cmp.Or(first, fmt.Errorf("%srole: %w", at, err))
		}
		ranks += w.Ranks
	}
	within("the number of ranks", float64(ranks), 1, maxRanks)
	if p.SplitFlow != "" && p.SplitFlow != "vllm" && p.SplitFlow != "sglang" {
		first = cmp.Or(first, fmt.Errorf("split_flow is vllm or sglang, not %.40q", p.SplitFlow))
	}
	return first
}
