package prompt

import (
	"encoding/json"
	"strings"
)

// The probes hold what tokenizers and templates most often disagree on: digits,
// runs of spaces, accents, other scripts, and the order and escaping of JSON.
var probeParts = []string{
	"$TEXT", `"It's 20250314,  or 3.14159?\n\n\tdef f(x): return x**2  # cafe\u0301, naïve, 你好, Привет, 🙂 "`,
	// A chat's last words outnumber tailTokens, so that no difference before them passes for one at its end.
	"$LAST", `"Go on, and say in your own words what each of those lines is for, one at a time and in the order given."`,
	"$SCHEMA", `{"type":"object","properties":{"zone":{"type":"string","description":"<l'été> & co"},"at":{"type":"number","default":2.0}},"required":["zone"]}`,
	"$ARGUMENTS", `"{\"zone\":\"Zürich\",\"at\":1.5}"`,
	"$CLOCK", `"name":"clock","description":"Tells the time."`,
}

var probeBodies = [...]struct {
	api    API
	fields string
}{
	{Completion, `"prompt":$TEXT`},
	{Embeddings, `"input":$TEXT`},
	{Chat, `"messages":[{"role":"user","content":$TEXT},{"role":"assistant","content":"Yes."},{"role":"user","content":$LAST}]`},
	{Chat, `"tools":[{"type":"function","function":{$CLOCK,"parameters":$SCHEMA}}],"messages":[
		{"role":"system","content":"Be brief."},{"role":"user","content":$TEXT},
		{"role":"assistant","content":"","tool_calls":[{"id":"call12345","type":"function","function":{"name":"clock","arguments":$ARGUMENTS}}]},
		{"role":"tool","tool_call_id":"call12345","content":$LAST}]`},
	{Responses, `"instructions":"Be brief.","input":$TEXT`},
	{Responses, `"tools":[{"type":"function",$CLOCK,"parameters":$SCHEMA}],"input":$TEXT`},
	{Messages, `"max_tokens":1,"system":"Be brief.","messages":[{"role":"user","content":$TEXT}]`},
	{Messages, `"max_tokens":1,"tools":[{$CLOCK,"input_schema":$SCHEMA}],"messages":[{"role":"user","content":$TEXT}]`},
}

// probes returns a request for each shape that has no options.
func probes(model string) (requests []*Request) {
	name, _ := json.Marshal(model) // A string always encodes.
	fill := strings.NewReplacer(probeParts...)
	for _, probe := range probeBodies {
		r, err := parse(probe.api, `{"model":`+string(name)+","+fill.Replace(probe.fields)+"}")
		if err != nil {
			panic(err)
		}
		requests = append(requests, r)
	}
	return requests
}
