package prompt

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

func kimiFiles() Files {
	var ranks []byte
	tokens := smallRanks()
	for rank, token := range tokens {
		ranks = fmt.Appendf(ranks, "%s %d\n", token, rank)
	}
	var added []string
	for i, name := range strings.Fields(`[BOS] [EOS] <|im_end|> <|im_user|> <|im_assistant|> <|im_system|> <|im_middle|> <think> </think>
		<|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>`) {
		added = append(added, fmt.Sprint(len(tokens)+i), jsonObject("content", Quote(name), "special", "true"))
	}
	config := jsonObject("tokenizer_class", `"TikTokenTokenizer"`, "auto_map", `{"AutoTokenizer":["tokenization_kimi.TikTokenTokenizer",null]}`,
		"bos_token", `"[BOS]"`, "eos_token", `"[EOS]"`, "added_tokens_decoder", jsonObject(added...))
	return Files{kimiFile: ranks, configFile: []byte(config), templateFile: must(os.ReadFile("testdata/kimi.jinja"))}
}

// kimiSchema draws a JSON schema from every keyword that Kimi reads. A few are ones that it gives up on.
func (a agent) kimiSchema(depth int) string {
	pairs := []string{"description", a.rarely(2, `"One"`, `"Two\n\nlines\n"`, `""`, "null"),
		"default", a.rarely(4, `"é\n"`, "true", "false", "null", "0", "2.0", "1e-7", `[1,{"b":1,"a":2}]`)}
	add := func(more ...string) string { return jsonObject(append(pairs, more...)...) }
	inner := func() string { return a.kimiSchema(depth + 1) }
	switch n := a.IntN(40); {
	case depth == 0 || depth < 3 && n < 5:
		definitions := ""
		if depth == 0 {
			definitions = jsonObject("Z", a.kimiSchema(2), "A", `{"type":"object"}`)
		}
		return add("type", `"object"`, "$defs", definitions, "properties", a.pick(jsonObject("z", inner(), "é", inner(), "B", inner()), "{}", jsonObject("z", inner())),
			"required", a.rarely(2, `["z"]`, `["é","none"]`), "additionalProperties", a.rarely(2, "true", "false", "{}", inner()))
	case depth < 3 && n < 11:
		return add("type", `"array"`, "items", a.pick(inner(), inner(), "", "true"), "minItems", a.rarely(2, "1"), "maxItems", a.rarely(2, "3"))
	case depth < 3 && n < 14:
		return add("anyOf", jsonArray(inner(), inner()))
	case n < 16:
		return add("$ref", `"#/$defs/A"`)
	case n < 20:
		return add("type", a.pick("", `"string"`, `["null","string"]`, `["string"]`), "enum", a.pick(`["a","b\"c"]`, `["a",null]`), "minLength", "1")
	case n < 22:
		return add("type", a.pick("", `"number"`, `"integer"`), "enum", a.pick("[1,true]", "[1,2]", "[1,2.5]"))
	case n < 24:
		return add("type", a.pick(`["integer","null"]`, `["object","array","boolean"]`))
	case n < 25:
		return a.pick("true", "false", "{}", add("oneOf", "[]"), add("$ref", `"#/definitions/A"`), add("type", `"string"`, "enum", "[1]"), add("type", `["date"]`))
	}
	return add("type", a.pick(`"string"`, `"string"`, `"integer"`, `"number"`, `"boolean"`, `"null"`),
		"pattern", a.rarely(2, `"^\\d$"`), "maxLength", a.rarely(2, "9"), "minimum", a.rarely(2, "0", "0.5"), "maximum", a.rarely(2, "1e16", "null"))
}

func kimiSamples() []sample {
	samples, a := append(agentSamples(1, 40), oddSamples()...), agent{rand.New(rand.NewPCG(3, 3))}
	chat := func(tools string, messages ...string) {
		samples = append(samples, sample{Chat, jsonObject("model", `"m"`, "messages", jsonArray(messages...), "tools", tools)})
	}
	for range 60 {
		function := jsonObject("name", `"f"`, "description", a.pick("", `"One\n\nTwo"`), "parameters", a.kimiSchema(0))
		chat(jsonArray(jsonObject("type", `"function"`, "function", function)), say("user", "Hi"))
	}
	// The class cuts a long run, and a long text. Engines differ in where they start counting.
	chat("", say("user", "a"+strings.Repeat("xy", 13_000)), say("assistant", "Yes"), say("user", strings.Repeat("é", 13_000)+strings.Repeat("abc", 5000)))
	chat("", say("system", "Be brief."), say("user", strings.Repeat("reading on ", 37_000)))
	return samples
}

func TestKimiEqualsEngines(t *testing.T) {
	t.Parallel()
	files := kimiFiles()
	files["tokenization_kimi.py"] = must(os.ReadFile("tokenizer/testdata/tokenization_kimi.py"))
	files["tool_declaration_ts.py"] = must(os.ReadFile(testenv.Installed(t, "kimi", "tool_declaration_ts.py")))
	d := deployment{
		name: "kimi", folder: folderOf(t, files), samples: kimiSamples(), accepted: 0.3, declined: 2,
		config: `{"max_position_embeddings":1000000}`, flags: []string{"--trust-remote-code"},
	}
	for _, d.oracle = range []oracle{oldVLLM, newVLLM} {
		compareWithEngine(t, d)
	}
	d.oracle, d.rules = sglang, Rules{ToolParser: "kimi_k2", ReasoningParser: "kimi_k2"}
	compareWithEngine(t, d)
	d.oracle, d.rules, d.flags, d.config = rust, Rules{}, nil, `{"model_type":"kimi_k2"}`
	compareWithEngine(t, d)
}

func TestKimiDeclinesToolsThatGrowWithoutBound(t *testing.T) {
	t.Parallel()
	const depth = 100
	long := `{"type":"string","description":"` + strings.Repeat(`x\n`, 50_000) + `"}`
	parameters := strings.Repeat(`{"type":"object","properties":{"a":`, depth) + long + strings.Repeat("}}", depth)
	r := must(parse(Responses, `{"input":"Hi","tools":[{"type":"function","name":"f","parameters":`+parameters+`}]}`))
	if _, err := loaded(t, folderOf(t, kimiFiles())).Tokens(nil, r); !errors.Is(err, errDeepSchema) {
		t.Errorf("got %v", err)
	}
}

func FuzzKimi(f *testing.F) {
	samples := kimiSamples()
	fuzzReaders(f, []*Codec{loaded(f, folderOf(f, kimiFiles()))}, samples[len(samples)-40:len(samples)-1], nil)
}
